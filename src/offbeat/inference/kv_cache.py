"""Holds the paged key-value cache, and attends over it with torch's own operations on any device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offbeat.inference.blocks import BLOCK
from offbeat.inference.scheduler import Step
from offbeat.models.attention import Layer, additive_mask, attend
from offbeat.models.hardware import trim_heap, upload

_GATHERED_TOKENS = 2**18  # at a time, which bounds the copy that attention reads


class KVCache:
    """Each layer has keys [blocks, heads, size, BLOCK] and values [blocks, heads, BLOCK, size]."""

    def __init__(self, size: int = 0, zeroed: bool = True) -> None:
        """torch's attention multiplies unwritten places by 0, so they must be finite. The kernels skip them."""
        self.size, self._new = size, Tensor.new_zeros if zeroed else Tensor.new_empty
        self.asked = size  # which is more than `size` if the last growth failed
        self.layers: dict[int, list[Tensor]] = {}

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return a layer's keys and values, which are allocated on first sight of its heads."""
        if index not in self.layers:
            shapes = (*key.shape[1:], BLOCK), (value.shape[1], BLOCK, value.shape[2])
            self.layers[index] = [self._new(key, (self.size, *shape)) for shape in shapes]
        return self.layers[index]

    def grow(self, size: int) -> None:
        self.asked = size
        for parts in self.layers.values():
            for index, old in enumerate(parts):
                parts[index] = self._new(old, (size, *old.shape[1:]))
                parts[index][: self.size] = old
            if parts[0].is_cpu:  # nothing larger fits the holes that these leave
                trim_heap()
        self.size = size

    def copy(self, copies: list[tuple[int, int]]) -> None:
        if copies and self.layers:
            parts = [part for both in self.layers.values() for part in both]
            sources, targets = upload(parts[0].device, *np.array(copies, np.int64).T)
            for part in parts:
                part.index_copy_(0, targets, part.index_select(0, sources))


class StepTensors(NamedTuple):
    """These are a step's arrays on the device."""

    ids: Tensor
    positions: Tensor
    owners: Tensor  # each token's sequence
    tables: Tensor
    slots: Tensor

    @classmethod
    def of(cls, step: Step, device: torch.device) -> "StepTensors":
        arrays = step.ids, step.positions, np.repeat(np.arange(len(step.counts)), step.counts), step.tables
        return cls(*upload(device, *(array.astype(np.int64) for array in (*arrays, step.slots))))


class PagedPlan:
    """Writes a step's keys and values, and attends over gathered blocks. It reads nothing back to the host."""

    def __init__(self, cache: KVCache, tensors: StepTensors, counts: np.ndarray) -> None:
        self.cache, self.tensors = cache, tensors
        self.blocks = tensors.tables[tensors.owners, tensors.positions // BLOCK]
        self.offsets = tensors.positions % BLOCK
        # Neighbours with equally many tokens attend as one batch: (first sequence, first token, sequences, tokens).
        most, starts = max(_GATHERED_TOKENS // (BLOCK * tensors.tables.shape[1]), 1), counts.cumsum() - counts
        firsts = np.flatnonzero((np.diff(counts, prepend=0) != 0) | (np.arange(len(counts)) % most == 0))
        self.batches = np.stack(
            [firsts, starts[firsts], np.diff(firsts, append=len(counts)), counts[firsts]], 1
        )

    def write(self, layer: Layer, key: Tensor, value: Tensor) -> list[Tensor]:
        keys, values = self.cache.layer(layer.index, key, value)
        keys[self.blocks, :, :, self.offsets], values[self.blocks, :, self.offsets] = key, value
        return [keys, values]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.write(layer, key, value)
        heads, outputs = key.shape[1], []
        for first, start, sequences, count in self.batches.tolist():
            tables = self.tensors.tables[first : first + sequences]
            tokens = slice(start, start + sequences * count)
            past_keys = keys[tables].permute(0, 2, 1, 4, 3).flatten(2, 3)
            past_values = values[tables].transpose(1, 2).flatten(2, 3)
            key_positions = torch.arange(past_keys.shape[2], device=key.device)
            behind = self.tensors.positions[tokens].view(sequences, 1, count, 1) - key_positions
            queries = query[tokens].unflatten(0, (sequences, count)).transpose(1, 2)
            if count == 1:  # the query heads that share a key head can stand in for positions
                queries = queries.reshape(sequences, heads, -1, query.shape[2])
            output = attend(
                layer, queries, past_keys, past_values, additive_mask(behind, layer.window, key.dtype)
            )
            outputs.append(
                (output if count == 1 else output.transpose(1, 2)).reshape(-1, query.shape[1], value.shape[2])
            )
        return torch.cat(outputs)
