"""Attends over packed sequences one at a time, since a dense mask over them all would be mostly zeros."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from offbeat.learner.packing import PackedSequences, Path
from offbeat.models.attention import Layer, additive_mask, attend

# What one more kernel call costs, in (query, key) pairs. Padding that wastes less is the better deal.
_CALL_COST = 8192


class PackedPlan:
    """Gathers sequences of similar length into padded batches, for the attention alone."""

    def __init__(self, packed: PackedSequences, device: torch.device) -> None:
        self.buckets = [_Bucket(paths, device) for paths in _similar([p for p in packed.paths if p.own])]
        places = np.concatenate([bucket.places for bucket in self.buckets])
        sources = np.empty(len(packed.ids), dtype=np.int64)
        sources[places[places >= 0]] = np.flatnonzero(places >= 0)
        self.sources = torch.from_numpy(sources).to(device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = [bucket.attend(layer, query, key, value) for bucket in self.buckets]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self.sources)


def _similar(paths: list[Path]) -> list[list[Path]]:
    buckets: list[list[Path]] = []
    keys = queries = needed = 0
    for path in sorted(paths, key=lambda path: (-path.own, -len(path.places))):
        keys, needed = max(keys, len(path.places)), needed + path.own * len(path.places)
        if not buckets or (len(buckets[-1]) + 1) * queries * keys > 1.15 * needed + _CALL_COST:
            buckets.append([])
            keys, queries, needed = len(path.places), path.own, path.own * len(path.places)
        buckets[-1].append(path)
    return buckets


class _Bucket:
    def __init__(self, paths: Sequence[Path], device: torch.device) -> None:
        lengths = np.array([len(path.places) for path in paths])[:, None]
        shared = np.array([path.shared for path in paths])[:, None]
        # After a short prefix, querying it again is cheaper than a mask: the kernel then skips the future.
        self.causal = bool((4 * shared <= lengths).all())
        first = np.zeros_like(shared) if self.causal else shared
        positions = first + np.arange((lengths - first).max())  # [sequences, queries]
        keys = np.stack([np.pad(path.places, (0, lengths.max() - len(path.places))) for path in paths])
        queries = np.take_along_axis(keys, np.minimum(positions, lengths - 1), axis=1)
        self.places = np.where((positions >= shared) & (positions < lengths), queries, -1).flatten()
        self.positions = torch.from_numpy(np.minimum(positions, lengths - 1)).to(device)
        self.queries, self.keys = torch.from_numpy(queries).to(device), torch.from_numpy(keys).to(device)
        self._masks: dict[int | None, Tensor] = {}

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            behind = self.positions[:, None, :, None] - torch.arange(
                self.keys.shape[1], device=self.keys.device
            )
            self._masks[window] = additive_mask(behind, window, dtype)
        return self._masks[window]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = _gather(query, self.queries), _gather(key, self.keys), _gather(value, self.keys)
        window = layer.window if layer.window and layer.window < self.keys.shape[1] else None
        causal = self.causal and window is None and layer.softcap is None
        mask = None if causal else self._mask(window, query.dtype)
        return attend(layer, query, key, value, mask).transpose(1, 2).flatten(0, 1)


def _gather(states: Tensor, places: Tensor) -> Tensor:
    """Turn [tokens, heads, size] into [sequences, heads, length, size], with a repeatable gradient."""
    return states.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
