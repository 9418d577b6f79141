"""Runs the model over one step's tokens, on the fastest path that this model and device have."""

import contextlib
from collections.abc import Callable

from torch import Tensor

from offbeat import kernels
from offbeat.config.schema import Speed
from offbeat.inference.graphs import Graphs
from offbeat.inference.kv_cache import KVCache, PagedPlan, StepTensors
from offbeat.inference.packed import pack_for_gpu, pack_in_place
from offbeat.inference.scheduler import Step
from offbeat.inference.states import SlotRecurrence, StateCache
from offbeat.models import LanguageModel, attention
from offbeat.models.architectures import is_llama_like
from offbeat.models.hardware import retry_smaller, upload
from offbeat.models.recurrent_layers import HybridPlan, family_of, follow_plans


class ModelRunner:
    def __init__(self, model: LanguageModel, speed: Speed) -> None:
        self.model, self.cache = model, KVCache(zeroed=not kernels.on(model.device))
        self._gpu = gpu = model.device.type == "cuda"
        self.fused = speed.varlen_attention or not gpu  # whether the device's kernels may be used
        self.compiled = gpu and speed.compile
        self.copies = False  # whether a GPU has room for merged and joined weights, which the engine decides
        # The kernel reads only the blocks that a sequence has, so wide block tables cost it nothing.
        least_blocks = 64 if self.fused else 8
        self.graphs = (
            Graphs(self._on_torch, model.device, least_blocks) if gpu and speed.cuda_graphs else None
        )
        self._decoder: Callable[[Step, KVCache], Tensor] | None = None  # built from the weights on first use
        self._packed = contextlib.ExitStack()
        self._layers: list[attention.Layer] = []
        self.states, self._hybrid = StateCache(), bool(family_of(model.architecture))
        model.module.config._attn_implementation = attention.NAME
        follow_plans(model.module, contextlib.ExitStack())

    def forward(self, step: Step, blocks: int, most_blocks: Callable[[], int]) -> Tensor:
        """Return the state of each sequence's last token. The cache must hold `blocks` now."""
        self._decoder = self._decoder or retry_smaller(self._build, self._forgo_copies)
        if blocks >= self.cache.size:
            wanted = most_blocks()
            # Room that is not zeroed takes no memory until it is written, so all of it can be reserved at once.
            if not kernels.on(self.model.device):  # a GPU grows in long strides, since each costs its graphs
                wanted = min(wanted, 2 * blocks + 4096 if self._gpu else blocks + blocks // 2 + 8)
            self.cache.grow(wanted + 1)
            if self.graphs:
                self.graphs.clear()
        self.cache.copy(step.copies)
        if self._hybrid:
            self._prepare_states(step)
        if step.only_decodes:
            return (
                self.graphs.run(step)
                if self.graphs and not step.pictures
                else self._decoder(step, self.cache)
            )
        (lasts,) = upload(self.model.device, step.counts.cumsum() - 1)
        return self._decoder(step, self.cache)[lasts]

    def _prepare_states(self, step: Step) -> None:
        if (highest := int(step.slots.max())) >= self.states.size:
            self.states.grow(highest + highest // 8 + 1)
            if self.graphs:
                self.graphs.clear()
        self.states.copy(step.slot_copies)

    def _build(self) -> Callable[[Step, KVCache], Tensor]:
        model = self.model
        if is_llama_like(model.module) and (self.compiled or kernels.on(model.device)):
            self._layers = self._layers or model.attention_layers()
        if self.compiled:
            pack_for_gpu(model, self._layers, self.copies, self._packed)
        if not kernels.on(model.device):
            pack_in_place(model, self._packed)
            return lambda step, _: self._on_torch(step, StepTensors.of(step, model.device))
        from offbeat.inference.fused import FusedDecoder, KernelPlan, KernelRecurrence

        if self._layers:
            pack_in_place(model, self._packed, only="lm_head")
            return FusedDecoder(model, self._layers)
        pack_in_place(model, self._packed)
        return lambda step, cache: self._run(
            step, StepTensors.of(step, model.device), KernelPlan(cache, step), KernelRecurrence
        )

    def _forgo_copies(self) -> None:
        self._packed.close()
        if not self.copies:
            raise MemoryError
        self.copies = False

    def _on_torch(self, step: Step, tensors: StepTensors) -> Tensor:
        kind = PagedPlan
        if self._gpu and self.fused:
            from offbeat.inference.gpu import GpuPagedPlan

            kind = GpuPagedPlan
        return self._run(step, tensors, kind(self.cache, tensors, step.counts), SlotRecurrence)

    def _run(
        self, step: Step, tensors: StepTensors, plan: attention.Plan, kind: type[SlotRecurrence]
    ) -> Tensor:
        if self._hybrid:
            plan = HybridPlan(plan.attend, kind(self.states, tensors.slots, step.counts))
        states = self.model.hidden(tensors.ids, tensors.positions, plan, step.pictures)
        if not (self.cache.layers or self._hybrid):
            raise attention.UnsupportedError("its attention takes no plan")
        return states

    def release(self) -> None:
        """Drop all that was built from the weights."""
        self._packed.close()
        if self.graphs:
            self.graphs.clear()
        self._decoder, self.cache = None, KVCache(zeroed=not kernels.on(self.model.device))
        self.states = StateCache()
