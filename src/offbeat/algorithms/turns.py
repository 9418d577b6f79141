"""These functions give each turn of an episode credit of its own, as GiGPO does (arXiv 2505.10978)."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from offbeat.algorithms.advantages import centred
from offbeat.chat.dialects import is_learned
from offbeat.chat.messages import as_messages
from offbeat.records import Trajectory


def turn_rewards(one: Trajectory) -> list[float]:
    """Give each turn's reward, and the last all that is left: [0.25, None] with 1 in all gives [0.25, 0.75]."""
    earlier = [turn.reward or 0.0 for turn in one.turns[:-1]]
    return [*earlier, (one.score.reward or 0.0) - math.fsum(earlier)] if one.turns else []


def observations(one: Trajectory) -> list[str]:
    """Give the text that each turn answers, which is all that came since the assistant last spoke."""
    asked = as_messages(one.problem.prompt)
    found, since = [], list[str]()
    for at, message in enumerate([*asked, *one.replies]):
        if message["role"] == "assistant":
            found += ["\n".join(since)] * (at >= len(asked) and is_learned(message, one.problem.origin))
            since = []
        elif message["role"] != "system":
            since.append(message["content"])
    if len(found) - one.text_is_returned <= len(one.turns) <= len(found):
        return found[: len(one.turns)]
    # An agent that rewrites its context has no one list of messages, so a turn answers all of its context.
    contexts = ((one.segments[turn.segment], turn.start) for turn in one.turns)
    return [repr(segment.prompt_ids + segment.token_ids[:start]) for segment, start in contexts]


def returns(rewards: Sequence[float], discount: float) -> list[float]:
    """Sum the discounted rewards from each turn on: [1, 0, 2] at 0.5 gives [1.5, 1, 2]."""
    return list(itertools.accumulate(reversed(rewards), lambda later, now: now + discount * later))[::-1]


def turn_advantages(episodes: Sequence[Trajectory], discount: float) -> list[list[float]]:
    """Give each turn its return, less the mean of the group's turns that answer the same observation."""
    found = [returns(turn_rewards(one), discount) for one in episodes]
    alike = defaultdict(list)
    for index, one in enumerate(episodes):
        for turn, observation in enumerate(observations(one)):
            alike[observation].append((index, turn))
    for places in alike.values():
        values = centred(torch.tensor([found[index][turn] for index, turn in places], dtype=torch.float64))
        for (index, turn), value in zip(places, values.tolist(), strict=True):
            found[index][turn] = value
    return found


def by_segment(one: Trajectory, values: Sequence[float]) -> list[list[float]]:
    """Lay a value for each turn, or for each token that the model wrote, over the tokens of each segment."""
    if len(values) == len(one.turns):
        values = [x for x, turn in zip(values, one.turns, strict=True) for _ in range(turn.start, turn.end)]
    rows, remaining = [[0.0] * len(segment.token_ids) for segment in one.segments], iter(values)
    for turn in one.turns:
        rows[turn.segment][turn.start : turn.end] = itertools.islice(remaining, turn.end - turn.start)
    return rows
