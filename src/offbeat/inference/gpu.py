"""Attends over the paged cache with the GPU kernels, under the model's own modules."""

import numpy as np
from torch import Tensor

from offbeat.inference.kv_cache import KVCache, PagedPlan, StepTensors
from offbeat.kernels.gpu import ops
from offbeat.models.attention import Layer
from offbeat.models.hardware import upload


class GpuPagedPlan(PagedPlan):
    """Reads the cache where it lies. A decoding step needs nothing more from the host, so a graph can hold it."""

    def __init__(self, cache: KVCache, tensors: StepTensors, counts: np.ndarray) -> None:
        super().__init__(cache, tensors, counts)
        self.counts, self._starts = counts, dict[int, Tensor]()

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        decodes, step = len(query) == len(self.counts), self.tensors
        starts = None if decodes else self._tile_starts(ops.paged_tile_tokens(query, value))
        cache, where = self.write(layer, key, value), (step.positions, step.owners, step.tables)
        return ops.attend_paged(query, cache, where, starts, layer.numbers, layer.sinks)

    def _tile_starts(self, size: int) -> Tensor:
        """Cut each sequence's tokens into tiles: counts of [1, 5] in tiles of 4 give [0, 1, 5, 6]."""
        if size not in self._starts:
            within = np.arange(self.counts.sum()) - np.repeat(self.counts.cumsum() - self.counts, self.counts)
            starts = np.append(np.flatnonzero(within % size == 0), len(within))
            (self._starts[size],) = upload(self.tensors.ids.device, starts)
        return self._starts[size]
