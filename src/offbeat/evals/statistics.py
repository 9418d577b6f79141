"""Computes greedy accuracy, avg@k and pass@k, with 95% intervals."""

import math
import statistics
from collections.abc import Sequence

from offbeat.records import Group, Score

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


def _graded(groups: Sequence[Group]) -> list[Group]:
    """Leave out the problems to which no reward applies, such as those with no gold. A failure stays in."""
    return [g for g in groups if any(c.score.reward is not None or c.score.error for c in g.completions)]


def _reward_means(scores: Sequence[Score]) -> dict[str, float]:
    """Average the sum, and each reward where it applies. A failure counts as 0."""
    values = {"reward": [score.reward or 0.0 for score in scores]}
    for score in scores:
        for name, value in score.parts.items():
            if value is not None or f"; {name}: " in f"; {score.error}":
                values.setdefault(f"reward/{name}", []).append(value or 0.0)
    return {key: statistics.fmean(found) for key, found in values.items() if found}


def greedy_metrics(groups: Sequence[Group]) -> dict[str, float]:
    scores = [group.completions[0].score for group in _graded(groups)]
    metrics = _estimate("accuracy", [float(score.correct) for score in scores]) | _reward_means(scores)
    truncated = statistics.fmean(group.completions[0].sample.truncated for group in groups)
    if turns := [one.turns for group in groups if (one := group.completions[0].transcript)]:
        metrics["turns"] = statistics.fmean(turns)
    return metrics | {"problems": len(scores), "truncated_fraction": truncated}


def pass_sizes(samples: int) -> list[int]:
    """List the k for which pass@k is logged: 2, 4 and 6 for 6 samples."""
    return sorted({2**power for power in range(1, samples.bit_length())} | {samples})


def sampled_metrics(groups: Sequence[Group], samples: int) -> dict[str, float]:
    right = [sum(completion.score.correct for completion in group.completions) for group in _graded(groups)]
    metrics = _estimate(f"avg@{samples}", [count / samples for count in right], samples)
    for k in pass_sizes(samples):
        metrics |= _estimate(f"pass@{k}", [pass_at_k(samples, count, k) for count in right], samples // k)
    return metrics
