"""Summarises a step's trajectories."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from offbeat.boxed import box_content
from offbeat.chat.thinking import after_thinking
from offbeat.records import STOP_REASONS, Group, Trajectory
from offbeat.rewards.text import canonical


def rollout_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    return _summary(groups) | by_source(groups, lambda own: _summary(own) | {"prompts": len(own)})


def by_source(groups: Sequence[Group], measure: Callable[[list[Group]], dict[str, Any]]) -> dict[str, Any]:
    """Measure the groups of each source in `data.mix` apart, under `source/<name>/`."""
    return {
        f"source/{name}/{key}": value
        for name in sorted(filter(None, {group.problem.source for group in groups}))
        for key, value in measure([group for group in groups if group.problem.source == name]).items()
    }


def _summary(groups: Sequence[Group]) -> dict[str, Any]:
    trajectories = [one for group in groups for one in group.trajectories]
    rewards = [c.score.reward for c in trajectories if c.score.reward is not None]
    lengths = [c.length for c in trajectories]
    metrics: dict[str, Any] = {
        "reward": statistics.fmean(rewards) if rewards else None,
        "reward_std": statistics.pstdev(rewards) if rewards else None,
    }
    for name in dict.fromkeys(name for c in trajectories for name in c.score.parts):
        values = [value for c in trajectories if (value := c.score.parts.get(name)) is not None]
        metrics[f"reward/{name}"] = statistics.fmean(values) if values else None
    metrics |= {
        "reward_errors": sum(c.score.error is not None for c in trajectories),
        "response_length": statistics.fmean(lengths),
        "truncated_fraction": statistics.fmean(c.truncated for c in trajectories),
        "signal_fraction": statistics.fmean(group.has_signal for group in groups),
        "same_answer_fraction": max(Counter(_label(c.text) for c in trajectories).values())
        / len(trajectories),
        "tokens": sum(lengths),
    }
    return metrics | episode_metrics(trajectories)


def _label(text: str) -> str:
    """Reduce a completion to its answer: "<think>hm</think> Bug." and "It is \\boxed{bug}" both give "bug"."""
    text = after_thinking(text)
    boxed = box_content(text, at + len("\\boxed")) if (at := text.rfind("\\boxed{")) >= 0 else None
    return canonical(boxed or text)


def episode_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Average over the episodes of several turns, if there are any."""
    episodes = [one for one in trajectories if one.env]
    values: dict[str, list[int]] = {
        "turns": [len(one.turns) for one in episodes],
        "tools/calls": [one.tool_calls for one in episodes],
        "tools/errors": [one.tool_errors for one in episodes],
        "rows_per_episode": [len(one.written) for one in episodes],
        **{f"stop/{reason}": [one.stop_reason == reason for one in episodes] for reason in STOP_REASONS},
    }
    return {name: statistics.fmean(found) for name, found in values.items() if found}
