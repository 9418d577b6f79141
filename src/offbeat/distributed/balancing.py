"""Shares work out so that every worker gets about as many tokens."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from offbeat.samples import TrainSample

T = TypeVar("T")


def balance(costs: Sequence[int], shares: int) -> list[list[int]]:
    """Give the dearest item left to the lightest share: [5, 3, 3, 1] in two gives the indices [[0, 3], [1, 2]]."""
    found: list[list[int]] = [[] for _ in range(shares)]
    loads = [0] * shares
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        lightest = loads.index(min(loads))
        found[lightest].append(index)
        loads[lightest] += costs[index]
    return [sorted(share) for share in found]


def balance_samples(samples: Sequence[TrainSample], shares: int) -> list[list[int]]:
    """Balance whole groups, so that each prompt is still computed once."""
    by_prompt = defaultdict(list)
    for index, sample in enumerate(samples):
        by_prompt[tuple(sample.prompt_ids), sample.images].append(index)
    groups = list(by_prompt.values())
    costs = [
        len(prompt) + sum(len(samples[i].token_ids) for i in group)
        for (prompt, _), group in by_prompt.items()
    ]
    return [[index for place in share for index in groups[place]] for share in balance(costs, shares)]


def in_order(shares: Iterable[Sequence[int]], results: Iterable[Sequence[T]]) -> list[T]:
    """Put the shares' results back into the order of the items."""
    found = dict(zip(itertools.chain(*shares), itertools.chain(*results), strict=True))
    return [found[index] for index in range(len(found))]
