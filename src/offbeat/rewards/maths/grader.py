"""Grade responses: the quick path here, and the rest in workers."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from offbeat.rewards.maths.brackets import depths
from offbeat.rewards.maths.extraction import offered_answers
from offbeat.rewards.maths.notation import MAX_ANSWER_LENGTH, MAX_NESTING
from offbeat.rewards.maths.pool import Pool, Verdict
from offbeat.rewards.maths.reading import quick_match, read

MAX_ANSWERS = 64  # that one response offers
MAX_WORKERS = 4
QUESTIONS_PER_WORKER = 64  # fewer do not repay the second that it takes to start one

Question = tuple[tuple[str, ...], str]  # the answers offered, and the gold


class MathGrader:
    def __init__(self) -> None:
        self._pool = Pool()

    def grade(self, pairs: Sequence[tuple[str, str]]) -> list[Verdict]:
        """A verdict for each (response, gold). A group's equal answers are compared once."""
        questions = [(tuple(offered_answers(response)), gold) for response, gold in pairs]
        verdicts = {question: verdict for question in set(questions) if (verdict := quick_verdict(*question))}
        hard = [question for question in dict.fromkeys(questions) if question not in verdicts]
        verdicts.update(zip(hard, self._compare(hard), strict=True))
        return [verdicts[question] for question in questions]

    def close(self) -> None:
        self._pool.close()

    def _compare(self, questions: list[Question]) -> list[Verdict]:
        workers = min(MAX_WORKERS, os.cpu_count() or 1, len(questions) // QUESTIONS_PER_WORKER)
        if workers <= 1:
            return [self._pool.compare(*question) for question in questions]
        with ThreadPoolExecutor(workers) as threads:
            return list(threads.map(lambda question: self._pool.compare(*question), questions))


def quick_verdict(answers: Sequence[str], gold: str) -> Verdict | None:
    """None when it takes a worker."""
    if not answers or len(answers) > MAX_ANSWERS:
        return Verdict(False)
    for name, text in [("gold", gold), *(("answer", answer) for answer in answers)]:
        if len(text) > MAX_ANSWER_LENGTH:
            return Verdict(False, f"the {name} has over {MAX_ANSWER_LENGTH} characters")
        if len(text) > MAX_NESTING and max(depths(text)) > MAX_NESTING:
            return Verdict(False, f"the {name} nests over {MAX_NESTING} brackets")
    matches = [quick_match(read(answer), read(gold)) for answer in answers]
    if False in matches:
        return Verdict(False)
    return Verdict(True) if all(matches) else None
