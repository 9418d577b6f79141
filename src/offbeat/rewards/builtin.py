"""The rewards that have a name: `math`, `exact` and `tool_call`."""

from collections.abc import Callable, Sequence

from offbeat.records import Attempt
from offbeat.rewards.maths.grader import MathGrader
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
        graded = (Outcome(float(verdict.right), verdict.note) for verdict in self._grader.grade(pairs))
        return [Outcome(None) if one.problem.answer is None else next(graded) for one in attempts]

    def close(self) -> None:
        self._grader.close()


class PairJudge:
    """A reward that is a quick function of the response and the gold."""

    def __init__(self, name: str, reward: Callable[[str, str], float]) -> None:
        self.name = name
        self._reward = reward

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Outcome]:
        return [self._judge(attempt.text, attempt.problem.answer) for attempt in attempts]

    def _judge(self, response: str, gold: str | None) -> Outcome:
        try:
            return Outcome(None if gold is None else self._reward(response, gold))
        except UnreadableGold as error:
            return Outcome(None, str(error))

    def close(self) -> None:
        """There is nothing to release."""


BUILT_IN: dict[str, Callable[[], MathJudge | PairJudge]] = {
    "math": MathJudge,
    "exact": lambda: PairJudge("exact", exact_reward),
    "tool_call": lambda: PairJudge("tool_call", tool_call_reward),
}
