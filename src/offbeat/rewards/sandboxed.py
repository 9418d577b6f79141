"""This module holds what the `code` and `sql` rewards share: finding a response's code, and grading side by side."""

import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from offbeat.chat.thinking import after_thinking
from offbeat.config.rewards import Reward
from offbeat.records import Problem, Trajectory
from offbeat.rewards.base import RewardContext, RewardFn, RewardResult
from offbeat.rewards.text import ANSWER_TAG, tagged_texts
from offbeat.sandbox.client import Sandbox, default_workers

T = TypeVar("T")

_OPENING_FENCE = re.compile(r"(`{3,})(?:[ \t]*([\w+#-]*)[ \t]*\n|(?i:(sql|python))\b)?")


class BadGold(Exception):
    """A row's query or tests cannot judge any response. The message says why."""


class NoGold(Exception):
    """A row has no query or tests, so the reward does not apply to it."""


class SandboxedReward(RewardFn):
    """This kind of reward runs what the model wrote. It is 1, or 0 with the reason in `extra`."""

    overlaps = True

    def __init__(self, reward: Reward) -> None:
        self.sandbox = Sandbox(f"reward: {self.name}", reward.timeout, reward.memory)
        self.workers = reward.concurrency or default_workers()
        self._places = threading.Semaphore(self.workers)  # several groups may be scored at once

    @abstractmethod
    def fault(self, problem: Problem, response: str) -> str | None:
        """Says why a response is wrong, or returns None if it is right."""

    @abstractmethod
    def gold_fault(self, problem: Problem) -> str | None:
        """Tries a row's own solution, and says what is wrong with the row if anything is."""

    def __call__(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]:
        texts = map(after_thinking, tagged_texts(trajectories, context.tokenizer))
        keys = [(id(one.problem), text) for one, text in zip(trajectories, texts, strict=True)]
        problems = {key: one.problem for key, one in zip(keys, trajectories, strict=True)}  # repeats run once
        results = self.each(lambda key: self._result(problems[key], key[1]), problems)
        return list(map(dict(zip(problems, results, strict=True)).__getitem__, keys))

    def each(self, function: Callable[[Any], T], items: Collection[Any]) -> list[T]:
        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(function, items))

    def _result(self, problem: Problem, response: str) -> RewardResult:
        try:
            with self._places:
                reason = self.fault(problem, response)
        except NoGold:
            return RewardResult(None)
        except BadGold as error:
            return RewardResult(None, str(error))
        return RewardResult(0.0, extra={f"{self.name}_reason": reason}) if reason else RewardResult(1.0)

    def close(self) -> None:
        self.sandbox.close()


def cells_of(problem: Problem) -> dict[str, Any]:
    """Returns a row's cells by names in one spelling, so that "Test List" and "testList" are `test_list`."""
    return {
        re.sub(r"(?<=[a-z])(?=[A-Z])|[\s_-]+", "_", str(name).strip()).lower(): cell
        for name, cell in problem.columns.items()
    }


def code_blocks(response: str, languages: Collection[str]) -> list[str]:
    """Lists the fenced blocks that are in one of these languages, or else in none. The last may be left open.

    A response with no fence is code as a whole, or within its answer tags.
    """
    text, blocks = response.replace("\r\n", "\n"), []
    while opening := _OPENING_FENCE.search(text):
        body, _, text = text[opening.end() :].partition(opening[1])
        blocks.append(((opening[2] or opening[3] or "").lower(), body))
    if not blocks:
        blocks = [("", tag["inside"]) for tag in ANSWER_TAG.finditer(text) if tag["closer"]] or [("", text)]
    named = [body for language, body in blocks if language in languages]
    return [body for body in named or [body for language, body in blocks if not language] if body.strip()]


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."
