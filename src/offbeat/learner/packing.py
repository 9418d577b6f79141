"""Lays sequences end to end with no padding, so that a prefix they share is computed once.

`[p, a]`, `[p, b]` become `[p, a, b]`, where `b` sees `p` and itself. A group's prompt is such a
prefix; so are a system message, and the opening words that two completions have in common.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Ids = Sequence[int]


@dataclass(frozen=True)
class Path:
    """A path says where one sequence's tokens lie among the packed ones."""

    places: np.ndarray
    shared: int  # how many of them an earlier sequence put there

    @property
    def own(self) -> int:
        return len(self.places) - self.shared


@dataclass(frozen=True)
class PackedSequences:
    """These are several sequences end to end, with each prefix that they share only once."""

    ids: np.ndarray
    positions: np.ndarray
    paths: list[Path]  # one per sequence, in the order given


def shared_length(first: Ids, second: Ids) -> int:
    for length, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return length
    return min(len(first), len(second))


def _in_order(sequences: Sequence[list[int]]) -> list[tuple[int, int]]:
    """Sort, which puts each sequence beside its longest match, and give (index, tokens shared with it)."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    before = [[], *(sequences[index] for index in order)]
    return [
        (index, shared_length(sequences[index], last)) for index, last in zip(order, before, strict=False)
    ]


def pack(sequences: Sequence[list[int]]) -> PackedSequences:
    """Pack sequences: [[5, 6, 7], [5, 6, 8]] gives ids [5, 6, 7, 8] at positions [0, 1, 2, 2]."""
    ids: list[int] = []
    positions: list[int] = []
    paths: dict[int, Path] = {}
    places = np.zeros(0, dtype=np.int64)
    for index, shared in _in_order(sequences):
        own = sequences[index][shared:]
        places = np.concatenate([places[:shared], np.arange(len(ids), len(ids) + len(own))])
        paths[index] = Path(places, shared)
        ids += own
        positions += range(shared, shared + len(own))
    return PackedSequences(
        np.array(ids), np.array(positions), [paths[index] for index in range(len(sequences))]
    )


def split(sequences: Sequence[list[int]], max_tokens: int) -> list[list[int]]:
    """Split sequences, by index, into packs of at most `max_tokens`. A longer one gets a pack to itself.

    A prefix that is common to a pack and fills over half of it does not count, or it would be computed again and again.
    """
    packs: list[list[int]] = []
    used = prefix = 0
    for index, shared in _in_order(sequences):
        # Even a repeat costs something, so that a pack's count of sequences is bounded too.
        cost, prefix = (
            max(len(sequences[index]) - shared, len(sequences[index]) // 64, 1),
            min(prefix, shared),
        )
        if not packs or used + cost > max_tokens + (prefix if 2 * prefix > max_tokens else 0):
            packs.append([])
            used, cost, prefix = 0, len(sequences[index]), len(sequences[index])
        packs[-1].append(index)
        used += cost
    return packs
