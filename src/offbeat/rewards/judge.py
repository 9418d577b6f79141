"""This reward asks a model behind an OpenAI-style endpoint for a verdict."""

import asyncio
import contextlib
import threading
from collections.abc import Sequence

from offbeat.config.api import DEFAULT_CONCURRENCY
from offbeat.config.rewards import Judge
from offbeat.records import Problem, Trajectory
from offbeat.rewards.base import RewardContext, RewardFn, RewardResult
from offbeat.rewards.client import Client, NoReply
from offbeat.rewards.judge_prompt import SYSTEM, judge_prompt, refuse_unknown_fields
from offbeat.rewards.user.conventions import as_result
from offbeat.rewards.verdict import read_verdict


class JudgeReward(RewardFn):
    name, overlaps = "judge", True

    def __init__(self, judge: Judge, timeout: float, concurrency: int | None) -> None:
        self.judge = judge
        self.client = Client(judge, timeout, concurrency or DEFAULT_CONCURRENCY, "the reward's `timeout`")
        # Several groups may be scored at once. On one loop they share the client's limit and its connections.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting, self._held = threading.Lock(), contextlib.ExitStack()

    def check(self, problems: Sequence[Problem], has_turns: bool) -> None:
        refuse_unknown_fields(self.judge.prompt, problems)

    def __call__(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]:
        prompts = [judge_prompt(self.judge.prompt, trajectory) for trajectory in trajectories]

        with self._starting:
            loop = self._loop = self._loop or self._held.enter_context(self.client.on_own_loop())
        asked = [
            asyncio.run_coroutine_threadsafe(one, loop) for one in map(self._grade, prompts, trajectories)
        ]
        return [one.result() for one in asked]

    def close(self) -> None:
        self._held.close()

    async def _grade(self, prompt: str, trajectory: Trajectory) -> RewardResult:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
        try:
            reply = await self.client.ask(messages, max_completion_tokens=self.judge.max_tokens)
        except NoReply as error:
            return RewardResult(None, str(error))
        if reply.is_cut:
            return RewardResult(
                None, "the judge was cut off before its verdict; raise reward.judge.max_tokens"
            )
        if (verdict := read_verdict(text := reply.message["content"], trajectory)) is None:
            return RewardResult(None, f"the judge gave no score of its own: {self.client.quote(text)}")
        return as_result(verdict, {"judge_reply": text})
