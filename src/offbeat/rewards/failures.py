"""This module says what a failure is worth, and warns of failures.

A failure that stayed out of its group's baseline would have advantage 0, and so beat every finished answer below
the mean. A model would then be paid to crash what it cannot solve.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from offbeat.records import Score

logger = logging.getLogger("offbeat")

_NO_CHANCE = 1e-6
WARNINGS_IN_FULL = 5  # per reward; after these, only each time the count doubles


def lowest(rewards: Iterable[float | None]) -> float:
    """Gives the lowest of the rewards and 0."""
    return min([0.0, *(reward for reward in rewards if reward is not None)])


def with_penalties(group: Sequence[Score], on_error: float | str, step: Sequence[Score] = ()) -> list[Score]:
    """Gives a group's failures a reward: under `lowest`, (1, failed) becomes (1, 0), and (−1, failed) (−1, −1).

    A group that all failed has no signal at any value. It takes the step's lowest, so as not to lift the mean.
    """
    if on_error == "skip" or not any(score.failed for score in group):
        return list(group)
    finished = _finished(group) or _finished(step)

    def worth(others: Iterable[float | None]) -> float:
        return lowest(others) if on_error == "lowest" else float(on_error)

    def penalised(score: Score) -> Score:
        parts = {name: worth(one.parts.get(name) for one in finished) for name in score.failed}
        return replace(score, reward=worth(one.reward for one in finished), parts={**score.parts, **parts})

    return [penalised(score) if score.failed else score for score in group]


def _finished(scores: Sequence[Score]) -> list[Score]:
    return [score for score in scores if score.reward is not None and not score.failed]


class BreakageWatch:
    """This tells code that has broken from code that fails on many answers, and so at times on a whole batch."""

    def __init__(self, parts: int = 1) -> None:
        """A batch comes in this many `parts`, and is judged whole."""
        self._parts, self._so_far = parts, list[Sequence[bool]]()
        self._worst_share = 0.0  # of failures, in any batch that partly worked
        self._in_a_row: int | None = None  # the failures since the last such batch

    def is_broken(self, failed: Sequence[bool], one_problem: bool) -> bool:
        """After a batch in which 80% failed, 61 more failures in a row may be chance, and 62 are not."""
        self._so_far.append(failed)
        if len(self._so_far) < self._parts:
            return False
        failed, self._so_far = [one for part in self._so_far for one in part], []
        one_problem &= self._parts == 1
        if not all(failed):
            self._worst_share, self._in_a_row = max(self._worst_share, sum(failed) / len(failed)), 0
            return False
        if self._in_a_row is None:
            return True
        one_bad_row = one_problem and not self._in_a_row
        self._in_a_row += len(failed)
        return not one_bad_row and self._worst_share**self._in_a_row < _NO_CHANCE


class ErrorLog:
    """This counts every failure of each reward, and warns of the first few and then ever more rarely."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._warnings: Counter[str] = Counter()
        self._told: Counter[str] = Counter()  # the count in the latest warning

    def add(self, name: str, errors: Sequence[str]) -> None:
        """Takes a sentence for each failure in a batch."""
        before = self._counts[name]
        self._counts[name] = count = before + len(errors)
        doubled = count.bit_length() > before.bit_length()
        for error in list(dict.fromkeys(errors))[: max(WARNINGS_IN_FULL - self._warnings[name], doubled)]:
            logger.warning("%s%s", error, f" That makes {count} failures so far." if count > 1 else "")
            self._warnings[name], self._told[name] = self._warnings[name] + 1, count

    def close(self) -> None:
        for name in self._counts - self._told:
            logger.warning("In all, %s failed %d times.", name, self._counts[name])
        self._told = self._counts.copy()
