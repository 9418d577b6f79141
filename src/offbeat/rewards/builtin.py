"""The rewards that have a name: `math`, `exact` and `tool_call`."""

from collections.abc import Callable, Sequence

from offbeat.records import Attempt, Problem
from offbeat.rewards.maths.copying import copies_question
from offbeat.rewards.maths.grader import MathGrader
from offbeat.rewards.maths.pool import Verdict
from offbeat.rewards.outcome import Context, Outcome
from offbeat.rewards.text import exact_reward
from offbeat.rewards.tools.matching import tool_call_reward
from offbeat.rewards.tools.parsing import UnreadableGold


class MathJudge:
    name = "math"

    def __init__(self) -> None:
        self._grader = MathGrader()

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Outcome]:
        pairs = [(one.text, one.problem.answer) for one in attempts if one.problem.answer is not None]
        verdicts = iter(self._grader.grade(pairs))
        return [
            Outcome(None) if one.problem.answer is None else self._outcome(one, next(verdicts))
            for one in attempts
        ]

    @staticmethod
    def _outcome(attempt: Attempt, verdict: Verdict) -> Outcome:
        gold, question = str(attempt.problem.answer), _question(attempt.problem)
        right = verdict.right and not (question and copies_question(attempt.text, gold, question))
        return Outcome(float(right), verdict.note)

    def close(self) -> None:
        self._grader.close()


def _question(problem: Problem) -> str:
    """The last thing that the user said. Earlier turns may be worked examples."""
    if not isinstance(problem.prompt, list):
        return str(problem.prompt)
    asked = [turn for turn in problem.prompt if isinstance(turn, dict) and turn.get("role") == "user"]
    return str(asked[-1].get("content")) if asked else ""


class QuickJudge:
    """A reward that is a quick function of the response and its problem's gold."""

    def __init__(self, name: str, reward: Callable[[str, Problem], float]) -> None:
        self.name = name
        self._reward = reward

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Outcome]:
        return [self._judge(attempt.text, attempt.problem) for attempt in attempts]

    def _judge(self, response: str, problem: Problem) -> Outcome:
        try:
            return Outcome(None if problem.answer is None else self._reward(response, problem))
        except UnreadableGold as error:
            return Outcome(None, str(error))

    def close(self) -> None:
        """There is nothing to release."""


def _exact(response: str, problem: Problem) -> float:
    """The label "1 (low)" is read as the gold "1", and a response that copies the label is still right."""
    golds = (problem.answer, problem.answer_as_written)
    return max(exact_reward(response, gold) for gold in golds if gold is not None)


def _tool_call(response: str, problem: Problem) -> float:
    return tool_call_reward(response, str(problem.answer))


BUILT_IN: dict[str, Callable[[], MathJudge | QuickJudge]] = {
    "math": MathJudge,
    "exact": lambda: QuickJudge("exact", _exact),
    "tool_call": lambda: QuickJudge("tool_call", _tool_call),
}
