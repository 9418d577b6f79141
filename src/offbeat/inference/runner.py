"""Runs the model over one step's tokens."""

import contextlib

import torch
from torch import Tensor

from offbeat.inference.graphs import Graphs
from offbeat.inference.kv_cache import KVCache, PagedPlan, StepTensors
from offbeat.inference.packed import is_linear, pack
from offbeat.inference.scheduler import Step
from offbeat.models import LanguageModel, attention


class ModelRunner:
    def __init__(self, model: LanguageModel, graphs: bool) -> None:
        self.model, self.cache = model, KVCache()
        self._blocks = 0  # in use at the last step, which the next batch will likely need too
        self.graphs = Graphs(self._forward, model.device) if graphs else None
        self._packed: contextlib.ExitStack | None = None
        model.module.config._attn_implementation = attention.NAME

    def forward(self, step: Step, blocks: int, capacity: int) -> Tensor:
        """Return the state of each sequence's last token. The cache must have `blocks`, of at most `capacity`."""
        if self._packed is None:
            self._pack()
        self._blocks = blocks
        if blocks >= self.cache.size:
            self.cache.grow(min(blocks + blocks // 4 + 8, capacity) + 1)
            if self.graphs:
                self.graphs.clear()
        self.cache.copy(step.copies)
        if self.graphs and len(step.ids) == len(step.counts):
            return self.graphs.replay(step)
        states = self._forward(step, StepTensors.of(step, self.model.device))
        return states[torch.from_numpy(step.counts.cumsum() - 1).to(states.device)]

    def _forward(self, step: Step, tensors: StepTensors) -> Tensor:
        return self.model.hidden(tensors.ids, tensors.positions, PagedPlan(self.cache, tensors, step.counts))

    def _pack(self) -> None:
        self._packed = contextlib.ExitStack()
        for name, module in self.model.module.named_modules() if self.model.device.type == "cpu" else ():
            if is_linear(module) and ".base_layer" not in name and ".lora_" not in name:
                module.forward = pack(self.model, name)
                self._packed.callback(delattr, module, "forward")

    def release(self) -> None:
        """Drop all that was built from the weights."""
        if self._packed:
            self._packed.close()
        if self.graphs:
            self.graphs.clear()
        self._packed, self.cache = None, KVCache(self._blocks + 1)
