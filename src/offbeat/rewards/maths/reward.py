"""This module grades responses for the `math` reward: plain cases here, and the rest in worker processes."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from offbeat.errors import InputError
from offbeat.records import Problem, Trajectory
from offbeat.rewards.base import RewardContext, RewardFn, RewardResult
from offbeat.rewards.letters import gold_letters
from offbeat.rewards.maths.answers import parse_answer, quick_match
from offbeat.rewards.maths.brackets import depths
from offbeat.rewards.maths.extraction import offered_answers, offered_letters
from offbeat.rewards.maths.notation import MAX_ANSWER_LENGTH, MAX_NESTING, standardise, strip_spaces
from offbeat.rewards.maths.number_words import SCALE
from offbeat.rewards.maths.numbers import read_number
from offbeat.rewards.maths.pool import Verdict, WorkerPool
from offbeat.rewards.maths.units import has_other_unit
from offbeat.rewards.text import tagged_texts

MAX_ANSWERS = 64  # that one response offers
MAX_WORKERS = 4
COMPARISONS_PER_WORKER = 64  # fewer do not repay the second that it takes to start one

_ASKS_IN_UNITS = re.compile(rf"(?:\b[Ii]n |\b[Hh]ow many |多少|几){SCALE}")

Comparison = tuple[tuple[str, ...], str]  # the answers offered, and the gold


class MathReward(RewardFn):
    name = "math"

    def __init__(self) -> None:
        if not hasattr(os, "fork"):
            raise InputError(
                "reward: math needs `fork` to limit the time that algebra takes, and Windows has none. "
                "Run offbeat under WSL, or set reward to exact or to a function of your own."
            )
        self._pool = WorkerPool()

    def __call__(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]:
        texts = tagged_texts(trajectories, context.tokenizer)
        comparisons = [_comparison(text, one.problem) for text, one in zip(texts, trajectories, strict=True)]
        # A group's equal answers are compared once.
        verdicts = {pair: quick_verdict(*pair) for pair in dict.fromkeys(comparisons) if pair}
        hard = [pair for pair, verdict in verdicts.items() if verdict is None]
        verdicts.update(zip(hard, self._compare(hard), strict=True))
        results = [RewardResult(None)] * len(trajectories)
        for at, pair in enumerate(comparisons):
            if pair and (verdict := verdicts[pair]):
                right = verdict.right and not _copies_question(*pair, _question(trajectories[at].problem))
                results[at] = RewardResult(float(right), verdict.note)
        return results

    def close(self) -> None:
        self._pool.close()

    def _compare(self, pairs: list[Comparison]) -> list[Verdict]:
        workers = min(MAX_WORKERS, os.cpu_count() or 1, len(pairs) // COMPARISONS_PER_WORKER)
        if workers <= 1:
            return [self._pool.compare(*pair) for pair in pairs]
        with ThreadPoolExecutor(workers) as threads:
            return list(threads.map(lambda pair: self._pool.compare(*pair), pairs))


def _comparison(response: str, problem: Problem) -> Comparison | None:
    if (gold := problem.answer) is None:
        return None
    if (wanted := gold_letters(gold)) and any(picks := offered_letters(response)):
        is_right = all(picks) and frozenset().union(*picks) == wanted
        return (gold,) * is_right, gold
    if _ASKS_IN_UNITS.search(_question(problem)) and not re.search(SCALE, gold):
        response = re.sub(SCALE, " ", response)  # "How many million?" has the gold 5, for "5 million"
    answers = tuple(offered_answers(response))
    if any(has_other_unit(answer[:MAX_ANSWER_LENGTH], gold, response) for answer in answers[:MAX_ANSWERS]):
        return (), gold
    return answers, gold


def quick_verdict(answers: Sequence[str], gold: str) -> Verdict | None:
    """Grades answers without sympy, or returns None when a worker has to compare them."""
    if not answers or len(answers) > MAX_ANSWERS:
        return Verdict(False)
    for name, text in [("gold", gold), *(("answer", answer) for answer in answers)]:
        if len(text) > MAX_ANSWER_LENGTH:
            return Verdict(False, f"the {name} has over {MAX_ANSWER_LENGTH} characters")
        if len(text) > MAX_NESTING and max(depths(text)) > MAX_NESTING:
            return Verdict(False, f"the {name} nests over {MAX_NESTING} brackets")
    matches = [quick_match(parse_answer(answer), parse_answer(gold)) for answer in answers]
    if False in matches:
        return Verdict(False)
    return Verdict(True) if all(matches) else None


def _question(problem: Problem) -> str:
    """Returns the last thing that the user said, since earlier turns may be worked examples."""
    if not isinstance(problem.prompt, list):
        return str(problem.prompt)
    asked = [turn for turn in problem.prompt if isinstance(turn, dict) and turn.get("role") == "user"]
    return str(asked[-1].get("content")) if asked else ""


def _copies_question(answers: Sequence[str], gold: str, question: str) -> bool:
    """Says whether a plain number is wanted and the response offers one of the question's own expressions."""
    # A copy has the same value as the answer, and RL would find that out.
    if not question or not all(map(read_number, parse_answer(gold).values)):
        return False
    offered = (value for answer in answers for value in parse_answer(answer).values)
    expressions = [value for value in offered if not read_number(value) and any(map(str.isdigit, value))]
    return any(strip_spaces(expression) in strip_spaces(standardise(question)) for expression in expressions)
