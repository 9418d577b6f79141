"""This module lists the built-in rewards by name, and defines `exact` and `tool_call`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from offbeat.chat.calls import has_markers
from offbeat.chat.thinking import after_thinking, ends_in_thinking
from offbeat.config.rewards import Reward
from offbeat.records import Problem, Trajectory
from offbeat.rewards.base import RewardContext, RewardFn, RewardResult
from offbeat.rewards.code import CodeReward
from offbeat.rewards.letters import picked_letters
from offbeat.rewards.maths.reward import MathReward
from offbeat.rewards.sandboxed import SandboxedReward
from offbeat.rewards.sql import SqlReward
from offbeat.rewards.text import ANSWER_TAG, canonical, opening_tag, tagged_texts
from offbeat.rewards.tools.matching import tool_call_reward
from offbeat.rewards.tools.parsing import UnreadableGold, predicted_calls


class ExactReward(RewardFn):
    """This reward is 1 for a response that is the gold, apart from case and closing punctuation."""

    name = "exact"

    def __call__(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]:
        texts = tagged_texts(trajectories, context.tokenizer)
        return [
            RewardResult(_exact(text, one.problem)) for text, one in zip(texts, trajectories, strict=True)
        ]


def _exact(response: str, problem: Problem) -> float | None:
    if problem.answer is None:
        return None
    # The label "1 (low)" is read as the gold "1", and a response that copies the label is still right.
    forms = (problem.answer, problem.answer_as_written, *problem.accepted)
    # Of several accepted answers, each is right alone, and the list of them is no answer.
    golds = {canonical(gold) for gold in (problem.accepted if problem.accepted[1:] else forms) if gold}
    reply = after_thinking(response)
    if golds & {canonical(response), canonical(reply)}:
        return 1.0
    letter = problem.answer if re.fullmatch("[A-Z]", problem.answer) else None
    answers = [tag["inside"] for tag in ANSWER_TAG.finditer(reply) if tag["closer"]] or [reply]
    return float(all(canonical(answer) in golds or picked_letters(answer) == {letter} for answer in answers))


class ToolCallReward(RewardFn):
    """This reward scores a response's tool calls against the gold calls."""

    name = "tool_call"

    def __call__(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]:
        return [
            _tool_call(
                opening_tag(one, context.tokenizer) + _marked_text(one, context.tokenizer), one.problem
            )
            for one in trajectories
        ]


def _marked_text(trajectory: Trajectory, tokenizer: Any) -> str:
    """Returns the response with its special tokens where they mark a call, since `trajectory.text` has lost them."""
    ids = trajectory.answer.token_ids
    if tokenizer is None or not ids:
        return trajectory.text
    stopped = not tokenizer.decode(ids[-1:], skip_special_tokens=True)
    text = tokenizer.decode(
        ids[:-1] if stopped else ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
    )
    return text if has_markers(text) else trajectory.text


def _tool_call(response: str, problem: Problem) -> RewardResult:
    gold = problem.answer
    if gold is not None and ends_in_thinking(response) and not predicted_calls(response, problem.tools):
        return RewardResult(0.0)  # it has not decided against a call
    try:
        return RewardResult(None if gold is None else tool_call_reward(response, gold, problem.tools))
    except UnreadableGold as error:
        return RewardResult(None, str(error))


def overlong_penalty(length: int, max_tokens: int, buffer: int) -> float:
    """Gives DAPO's soft penalty: with a limit of 100 and a buffer of 20, lengths 80, 90 and 100 get 0, −0.5 and −1."""
    return max(min((max_tokens - buffer - length) / buffer, 0.0), -1.0)


class OverlongReward(RewardFn):
    """This reward is a penalty for answers that come near `rollout.max_tokens`."""

    name = "overlong"

    def __init__(self, buffer: int | None) -> None:
        self.buffer = buffer

    def __call__(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]:
        if not (limit := context.max_tokens):  # `offbeat grade` has text alone
            return [RewardResult(None)] * len(trajectories)
        buffer = min(self.buffer or max(limit // 5, 1), limit)
        return [RewardResult(overlong_penalty(len(one.token_ids), limit, buffer)) for one in trajectories]


BUILT_IN: dict[str, Callable[[], RewardFn]] = {
    fn.name: fn for fn in (MathReward, ExactReward, ToolCallReward)
}
SANDBOXED: dict[str, Callable[[Reward], SandboxedReward]] = {"code": CodeReward, "sql": SqlReward}
