"""Share work out so that every worker gets about as many tokens."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from offbeat.records import Request, TrainSample

T = TypeVar("T")


def deal(costs: Sequence[int], hands: int) -> list[list[int]]:
    """Indices for each hand, dearest first to the lightest. [5, 3, 3, 1] in two hands gives [[0, 3], [1, 2]]."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [0] * hands
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        lightest = loads.index(min(loads))
        dealt[lightest].append(index)
        loads[lightest] += costs[index]
    return [sorted(hand) for hand in dealt]


def deal_requests(requests: Sequence[Request], hands: int) -> list[list[int]]:
    return deal([len(r.prompt_ids) + len(r.seeds) * r.max_tokens for r in requests], hands)


def deal_targets(targets: Sequence[TrainSample], hands: int) -> list[list[int]]:
    """Groups stay whole, so that each prompt is still computed once."""
    by_prompt = defaultdict(list)
    for index, target in enumerate(targets):
        by_prompt[tuple(target.prompt_ids)].append(index)
    groups = list(by_prompt.values())
    costs = [
        len(prompt) + sum(len(targets[i].token_ids) for i in group) for prompt, group in by_prompt.items()
    ]
    return [[index for place in hand for index in groups[place]] for hand in deal(costs, hands)]


def in_order(hands: Iterable[Sequence[int]], results: Iterable[Sequence[T]]) -> list[T]:
    """Undo a deal."""
    found = {
        i: one for hand, many in zip(hands, results, strict=True) for i, one in zip(hand, many, strict=True)
    }
    return [found[index] for index in range(len(found))]
