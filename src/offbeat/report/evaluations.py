"""This module follows each evaluation problem from a run's first evaluation to its best and its last."""

from dataclasses import dataclass

from offbeat.report.excerpts import evenly
from offbeat.report.failures import Breakdown, Line, breakdown, is_scored
from offbeat.runs import Run
from offbeat.runs.run import answer_steps, best_step

PROBLEMS = 60  # of each kind, which the sets share
_FEWEST = 5
# A problem's kind follows from whether it was right before and after.
CHANGES = {(True, False): "Became wrong", (False, True): "Became right"}
_KINDS = CHANGES | {(False, False): "Still wrong", (True, True): "Still right"}
_KINDS_OF_ONE = {(False, False): "Wrong", (True, True): "Right"}


@dataclass(frozen=True)
class Kind:
    title: str
    count: int
    problems: list[list[Line]]  # a bounded choice, each with its answers in the order of their steps


@dataclass(frozen=True)
class EvalSet:
    name: str
    before: int
    after: int  # the best step, or the last if none beat the first
    best: int | None
    breakdown: Breakdown | None
    kinds: list[Kind]


def greedy_answers(run: Run, name: str, step: int) -> dict[int, Line]:
    """Gives the answers that an evaluation's accuracy counts, by their problems' numbers."""
    return {
        one["problem"]: one | {"step": step} for one in run.answers(name, step) if one.get("greedy", True)
    }


def eval_sets(run: Run) -> list[EvalSet]:
    sets, best = answer_steps(run), best_step(run)
    return [
        _eval_set(run, name, steps, best, max(PROBLEMS // len(sets), _FEWEST)) for name, steps in sets.items()
    ]


def _eval_set(run: Run, name: str, steps: list[int], best: int | None, most: int) -> EvalSet:
    before, after = steps[0], best if best is not None and best in steps[1:] else steps[-1]
    answers = {step: greedy_answers(run, name, step) for step in sorted({before, after, steps[-1]})}
    titles, problems = _KINDS if after != before else _KINDS_OF_ONE, dict[str, list[list[Line]]]()
    has_scores = any(is_scored(one) for own in answers.values() for one in own.values())
    for number, last in answers[after].items():
        verdicts = bool(answers[before].get(number, last).get("correct")), bool(last.get("correct"))
        own = [one[number] for one in answers.values() if number in one]
        problems.setdefault(titles[verdicts] if has_scores else "Not scored", []).append(own)
    kinds = [
        Kind(title, len(problems[title]), evenly(problems[title], most))
        for title in (*titles.values(), "Not scored")
        if title in problems
    ]
    counted = breakdown({step: list(own.values()) for step, own in answers.items()})
    return EvalSet(name, before, after, best, counted, kinds)
