"""Runs the model over one step's tokens, on the fastest path that this model and device have."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from offbeat import kernels
from offbeat.inference.graphs import Graphs
from offbeat.inference.kv_cache import KVCache, PagedPlan, StepTensors
from offbeat.inference.packed import pack_in_place
from offbeat.inference.scheduler import Step
from offbeat.models import LanguageModel, attention
from offbeat.models.architectures import is_llama_like


class ModelRunner:
    def __init__(self, model: LanguageModel, graphs: bool) -> None:
        self.model, self.cache = model, KVCache(zeroed=not kernels.on(model.device))
        self.graphs = Graphs(self._on_torch, model.device) if graphs else None
        self._decoder: Callable[[Step, KVCache], Tensor] | None = None  # built from the weights on first use
        self._packed = contextlib.ExitStack()
        self._layers: list[attention.Layer] = []
        model.module.config._attn_implementation = attention.NAME

    def forward(self, step: Step, blocks: int, most_blocks: Callable[[], int]) -> Tensor:
        """Return the state of each sequence's last token. The cache must hold `blocks` now."""
        self._decoder = self._decoder or self._build()
        if blocks >= self.cache.size:
            # Room that is not zeroed takes no memory until it is written, so all of it can be reserved at once.
            wanted = (
                most_blocks()
                if kernels.on(self.model.device)
                else min(blocks + blocks // 2 + 8, most_blocks())
            )
            self.cache.grow(wanted + 1)
            if self.graphs:
                self.graphs.clear()
        self.cache.copy(step.copies)
        if step.only_decodes:
            return self.graphs.replay(step) if self.graphs else self._decoder(step, self.cache)
        return self._decoder(step, self.cache)[
            torch.from_numpy(step.counts.cumsum() - 1).to(self.model.device)
        ]

    def _build(self) -> Callable[[Step, KVCache], Tensor]:
        model = self.model
        if not kernels.on(model.device):
            pack_in_place(model, self._packed)
            return lambda step, _: self._on_torch(step, StepTensors.of(step, model.device))
        from offbeat.inference.fused import FusedDecoder, KernelPlan

        if is_llama_like(model.module):
            self._layers = self._layers or model.attention_layers()
            pack_in_place(model, self._packed, only="lm_head")
            return FusedDecoder(model, self._layers)
        pack_in_place(model, self._packed)
        return lambda step, cache: model.hidden(
            *StepTensors.of(step, model.device)[:2], KernelPlan(cache, step)
        )

    def _on_torch(self, step: Step, tensors: StepTensors) -> Tensor:
        return self.model.hidden(tensors.ids, tensors.positions, PagedPlan(self.cache, tensors, step.counts))

    def release(self) -> None:
        """Drop all that was built from the weights."""
        self._packed.close()
        if self.graphs:
            self.graphs.clear()
        self._decoder, self.cache = None, KVCache(zeroed=not kernels.on(self.model.device))
