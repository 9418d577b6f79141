"""This module picks a bounded sample of a run's completions and lessons, so that its report stays small."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from offbeat.report.failures import COUNTED_KEYS
from offbeat.runs import Run

Row = dict[str, Any]
T = TypeVar("T")

STEPS = 8
GROUPS_PER_STEP = 8
COMPLETIONS_PER_GROUP = 8
LESSONS_PER_STEP = 6
CHARACTERS = 2400


@dataclass(frozen=True)
class GroupExcerpt:
    rewards: list[float | None]  # of all its completions
    completions: list[Row]  # highest reward first

    @property
    def has_signal(self) -> bool:
        return len(set(self.rewards) - {None}) > 1


@dataclass(frozen=True)
class StepExcerpt:
    step: int
    groups: list[GroupExcerpt]
    group_count: int
    counted: list[Row]  # all its completions, without their texts
    lessons: list[Row]
    verdicts: Counter[str]  # of all its lessons


def excerpts(run: Run, steps: Sequence[int]) -> list[StepExcerpt]:
    found = []
    for step in evenly(steps, STEPS):
        rollouts, lessons = [row | {"step": step} for row in run.rollouts(step)], list(run.lessons(step))
        groups = _group_excerpts(rollouts)
        chosen = sorted(groups, key=lambda group: not group.has_signal)[:GROUPS_PER_STEP]
        counted = [{key: row[key] for key in COUNTED_KEYS if key in row} for row in rollouts]
        verdicts = Counter(lesson["verdict"] for lesson in lessons)
        if groups or lessons:
            found.append(StepExcerpt(step, chosen, len(groups), counted, _sample_lessons(lessons), verdicts))
    return found


def evenly(items: Sequence[T], count: int) -> list[T]:
    """Returns at most `count` evenly spaced items, including the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]


def _group_excerpts(rollouts: list[Row]) -> list[GroupExcerpt]:
    rollouts = sorted(rollouts, key=lambda row: (row["group"], row["reward"] is None, -(row["reward"] or 0)))
    groups = (list(rows) for _, rows in itertools.groupby(rollouts, key=lambda row: row["group"]))
    return [GroupExcerpt([r["reward"] for r in rows], evenly(rows, COMPLETIONS_PER_GROUP)) for rows in groups]


def _sample_lessons(lessons: list[Row]) -> list[Row]:
    """Picks lessons from each verdict in turn, so that rejected ones do not crowd out a rare kept one."""
    by_verdict: dict[str, list[Row]] = {"kept": []}
    for lesson in lessons:
        by_verdict.setdefault(lesson["verdict"], []).append(lesson)
    turns = itertools.chain.from_iterable(itertools.zip_longest(*by_verdict.values()))
    return list(filter(None, turns))[:LESSONS_PER_STEP]


def readable(value: Any) -> str:
    """Returns text or chat messages as text. A long one loses its middle, since the answer comes last."""
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        value = "\n\n".join(f"[{message.get('role')}] {message.get('content')}" for message in value)
    return shortened("" if value is None else str(value), CHARACTERS)


def shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
