"""Attends over packed sequences with the GPU kernels, under the model's own modules."""

import functools

import numpy as np
import torch
from torch import Tensor

from offbeat.kernels.gpu import ops
from offbeat.learner.packed_attention import PackedPlan
from offbeat.learner.packing import PackedSequences
from offbeat.models.attention import Layer
from offbeat.models.hardware import upload

_WIDEST_HEAD = 256  # beyond this, the backward kernels' tiles fit in neither registers nor shared memory


class GpuPackedPlan:
    """Attends over sequences of any lengths where they lie, with nothing gathered or padded."""

    def __init__(self, packed: PackedSequences, device: torch.device) -> None:
        self.tiles = functools.cache(lambda *sizes: ops.RowTiles(*upload(device, *tiles_of(packed, *sizes))))
        self.gathering = functools.cache(lambda: PackedPlan(packed, device))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if max(key.shape[2], value.shape[2]) > _WIDEST_HEAD:
            return self.gathering().attend(layer, query, key, value)
        tiles = self.tiles(ops.tile_size(query, value), layer.numbers[1])
        return ops.attend_row(query, key, value, tiles, layer.numbers, layer.sinks)


def tiles_of(packed: PackedSequences, size: int, window: int) -> list[np.ndarray]:
    """Give the fields of `RowTiles`. A pair of tiles is left out only if no query of one sees a key of the other."""
    padding, ends = -len(packed.ids) % size, np.zeros(len(packed.ids), np.int32)
    for path in packed.paths:
        ends[path.places] = np.maximum(ends[path.places], path.places[-1] + 1)
    ends, positions = np.pad(ends, (0, padding)), np.pad(packed.positions, (0, padding), "edge")
    by_tile, firsts = positions.reshape(-1, size), np.arange(0, len(ends), size)
    sees = (firsts <= firsts[:, None]) & (firsts[:, None] < ends.reshape(-1, size).max(1))  # [queries, keys]
    sees &= by_tile.min(1)[:, None] - by_tile.max(1) < window
    lists = [part for side in (sees, sees.T) for part in (np.r_[0, side.sum(1).cumsum()], side.nonzero()[1])]
    return [array.astype(np.int32) for array in (positions, ends, *lists)]
