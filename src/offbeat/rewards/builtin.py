"""This module lists the built-in rewards by name, and defines `exact` and `tool_call`."""

from collections.abc import Callable, Sequence
from typing import Any

from offbeat.records import Attempt, Problem
from offbeat.rewards.base import RewardContext, RewardFn, RewardResult
from offbeat.rewards.maths.reward import MathReward
from offbeat.rewards.text import after_thinking, canonical
from offbeat.rewards.tools.matching import tool_call_reward
from offbeat.rewards.tools.parsing import UnreadableGold
from offbeat.text.calls import has_markers


class ExactReward(RewardFn):
    """This reward is 1 for a response that is the gold, apart from case and closing punctuation."""

    name = "exact"

    def __call__(self, attempts: Sequence[Attempt], context: RewardContext) -> list[RewardResult]:
        return [RewardResult(None if one.problem.answer is None else _exact(one)) for one in attempts]


def _exact(attempt: Attempt) -> float:
    # The label "1 (low)" is read as the gold "1", and a response that copies the label is still right.
    golds = (attempt.problem.answer, attempt.problem.answer_as_written)
    responses = (canonical(attempt.text), canonical(after_thinking(attempt.text)))
    return float(any(canonical(gold) in responses for gold in golds if gold is not None))


class ToolCallReward(RewardFn):
    """This reward scores a response's tool calls against the gold calls."""

    name = "tool_call"

    def __call__(self, attempts: Sequence[Attempt], context: RewardContext) -> list[RewardResult]:
        return [_tool_call(_marked_text(one, context.tokenizer), one.problem) for one in attempts]


def _marked_text(attempt: Attempt, tokenizer: Any) -> str:
    """Returns the response with its special tokens where they mark a call, since `attempt.text` has lost them."""
    ids = attempt.token_ids
    if tokenizer is None or not ids:
        return attempt.text
    stopped = not tokenizer.decode(ids[-1:], skip_special_tokens=True)
    text = tokenizer.decode(
        ids[:-1] if stopped else ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
    )
    return text if has_markers(text) else attempt.text


def _tool_call(response: str, problem: Problem) -> RewardResult:
    gold = problem.answer
    try:
        return RewardResult(None if gold is None else tool_call_reward(response, gold, problem.tools))
    except UnreadableGold as error:
        return RewardResult(None, str(error))


BUILT_IN: dict[str, Callable[[], RewardFn]] = {
    fn.name: fn for fn in (MathReward, ExactReward, ToolCallReward)
}
