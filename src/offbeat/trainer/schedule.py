"""Decides which weights sample which step. Version v is the weights after v steps."""

import bisect
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offbeat.config import Schedule
from offbeat.config.schema import LONGEST_AUTO_INTERVAL

History = Sequence[Mapping[str, Any]]  # the metrics of the steps so far

DRIFT_BOUND = 0.1  # in mean |logp − old|. docs/results.md has the experiment that chose it.


def version_for(step: int, schedule: Schedule) -> int:
    """Name the version that samples a step. Interval 2 and offset 1 give 0 0 0 2 2 4 4 for steps 0 to 6."""
    if schedule.offline or step < schedule.offset:
        return 0
    assert schedule.sync_interval != "auto"
    return schedule.sync_interval * ((step - schedule.offset) // schedule.sync_interval)


def steps_to_sample(version: int, first_unsampled: int, steps: int, schedule: Schedule) -> range:
    """List the steps whose batches must be sampled now, before the weights move on from `version`.

    In an extended run that includes steps whose own version is gone: they sync afresh.
    """
    end = first_unsampled
    while end < steps and version_for(end, schedule) <= version:
        end += 1
    return range(first_unsampled, end)


def next_interval(interval: int, drift: float | None) -> int:
    """Double an interval whose drift was under half the bound, and cut one that was over it in proportion.

    An interval of 8 becomes 16, 8 and 4 at drifts of 0.4, 0.8 and 2 times the bound.
    """
    if drift is None:  # no token was scored
        return interval
    if drift > DRIFT_BOUND:
        return max(int(interval * DRIFT_BOUND / drift), 1)
    return min(2 * interval, LONGEST_AUTO_INTERVAL) if drift < DRIFT_BOUND / 2 else interval


@dataclass
class AutoSchedule:
    """This is `sync_interval: auto`. It follows from the logged metrics alone, so a resume need only read them."""

    offset: int
    version: int = 0  # of the latest sync
    interval: int = 1  # from there to the next

    def steps_to_sample(self, version: int, first_unsampled: int, steps: int, history: History) -> range:
        while (due := self.version + self.interval) <= version:
            drift = _drift(history, due - (self.interval + 1) // 2, due)
            self.version, self.interval = due, next_interval(self.interval, drift)
        return range(first_unsampled, min(self.version + self.interval + self.offset, steps))


def _drift(history: History, start: int, stop: int) -> float | None:
    """Give the drift of the stalest batch in these steps on which any token was scored.

    The steps are an interval's later half, since its fresh batches say nothing of its length.
    """
    first, end = (
        bisect.bisect_left(history, step, key=operator.itemgetter("step")) for step in (start, stop)
    )
    rows = [row for row in history[first:end] if row.get("sampler_drift") is not None]
    return max(rows, key=operator.itemgetter("staleness", "step"))["sampler_drift"] if rows else None
