"""Computes greedy accuracy, avg@k and pass@k, with 95% intervals."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from offbeat.envs.metrics import episode_metrics
from offbeat.records import Group, Score
from offbeat.rewards.failures import lowest

_Z = 1.959964


def pass_at_k(samples: int, right: int, k: int) -> float:
    """Give the chance that k of the samples hold a right one: 0.7 for 2 right of 5, at k = 2."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def interval(scores: Sequence[float], samples: int = 1) -> tuple[float, float]:
    """Give Wilson's interval for the mean of per-problem scores in [0, 1]: 0.237 to 0.763 for 5 right of 10.

    A mean of several samples varies less than a coin, so it counts as more trials, up to `samples`.
    """
    mean, variance = statistics.fmean(scores), statistics.pvariance(scores)
    trials = len(scores) * (min(mean * (1 - mean) / variance, samples) if variance else 1)
    centre = mean + _Z**2 / (2 * trials)
    margin = _Z * math.sqrt(mean * (1 - mean) / trials + _Z**2 / (4 * trials**2))
    low, high = ((centre + side * margin) / (1 + _Z**2 / trials) for side in (-1, 1))
    return max(min(low, mean), 0.0), min(max(high, mean), 1.0)


def _estimate(name: str, scores: Sequence[float], samples: int = 1) -> dict[str, float]:
    if not scores:
        return {}
    low, high = interval(scores, samples)
    return {name: statistics.fmean(scores), f"{name}_low": low, f"{name}_high": high}


def _graded(groups: Sequence[Group]) -> Sequence[Group]:
    """Count every problem, unless no reward applies to any, as in a set with no gold."""
    scores = (completion.score for group in groups for completion in group.trajectories)
    return groups if any(score.reward is not None or score.error for score in scores) else []


def _values(score: Score) -> dict[str, float | None]:
    """Give the sum and each reward that applies, by key. None stands for a failure."""
    parts = {
        f"reward/{name}": None if name in score.failed else value
        for name, value in score.parts.items()
        if value is not None or f"; {name}: " in f"; {score.error}"
    }
    return {"reward": None if score.failed else score.reward} | parts


def reward_floors(groups: Sequence[Group], earlier: Mapping[str, float]) -> dict[str, float]:
    """Give the lowest value so far of each reward that has been negative, which is what a failure is worth.

    Earlier evaluations count, or else a model could beat them by crashing on all but its best problems.
    """
    floors = dict(earlier)
    for group in groups:
        for key, value in _values(group.trajectories[0].score).items():
            floors[key] = lowest([floors.get(key), value])
    return {key: floor for key, floor in floors.items() if floor}


def _reward_means(groups: Sequence[Group], floors: Mapping[str, float]) -> dict[str, float | None]:
    """Average the sum and each reward. With no answer scored, a mean is None: any number might beat real ones."""
    answers = [(group.problem.source, group.trajectories[0].score) for group in groups]
    values = [(source, score, _values(score)) for source, score in answers]
    means: dict[str, float | None] = {}
    for key in dict.fromkeys(key for *_, own in values for key in own):
        # An answer with no sum, such as a broken episode, also lacks the rewards that others of its source got.
        sources = {source for source, _, own in values if key in own}
        found = [
            own.get(key)
            for source, score, own in values
            if key in own or (score.reward is None and source in sources)
        ]
        scored = any(
            own.get(key) is not None or (key in own and score.reward is not None) for _, score, own in values
        )
        filled = [floors.get(key, 0.0) if value is None else value for value in found]
        means[key] = statistics.fmean(filled) if scored else None
    return means


def greedy_metrics(groups: Sequence[Group], floors: Mapping[str, float]) -> dict[str, Any]:
    completions, graded = [group.trajectories[0] for group in groups], _graded(groups)
    scores = [group.trajectories[0].score for group in graded]
    episodes = episode_metrics(completions)
    return {
        **_estimate("accuracy", [float(score.correct) for score in scores]),
        **_reward_means(graded, floors),
        **{key: episodes[key] for key in ("turns", "tools/calls", "tools/errors") if key in episodes},
        "problems": len(scores),
        "unscored": sum(score.reward is None and not score.error for score in scores),
        "truncated_fraction": statistics.fmean(one.truncated for one in completions),
    }


def pass_sizes(samples: int) -> list[int]:
    """List the k for which pass@k is logged: 2, 4 and 6 for 6 samples."""
    return sorted({2**power for power in range(1, samples.bit_length())} | {samples})


def sampled_metrics(groups: Sequence[Group], samples: int) -> dict[str, float]:
    right = [sum(completion.score.correct for completion in group.trajectories) for group in _graded(groups)]
    metrics = _estimate(f"avg@{samples}", [count / samples for count in right], samples)
    for k in pass_sizes(samples):
        metrics |= _estimate(f"pass@{k}", [pass_at_k(samples, count, k) for count in right], samples // k)
    return metrics
