"""This reward asks a model behind an OpenAI-style endpoint for a verdict."""

import asyncio
import os
import re
from collections.abc import Sequence

import openai

from offbeat.config.rewards import DEFAULT_CONCURRENCY, Judge
from offbeat.errors import InputError
from offbeat.records import Problem, Trajectory
from offbeat.rewards.base import RewardContext, RewardFn, RewardResult
from offbeat.rewards.judge_prompt import SYSTEM, judge_prompt, refuse_unknown_fields
from offbeat.rewards.user.conventions import as_result
from offbeat.rewards.verdict import read_verdict

RETRIES = 5
QUOTED_CHARACTERS = 200  # of a server's text, in an error


class NoVerdict(Exception):
    """The judge could not be asked, or said nothing that is a score."""


class JudgeReward(RewardFn):
    name, overlaps = "judge", True

    def __init__(self, judge: Judge, timeout: float, concurrency: int | None) -> None:
        self.judge, self.timeout, self.concurrency = judge, timeout, concurrency or DEFAULT_CONCURRENCY
        self._key = os.environ.get(judge.key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(
                f"The judge's key in {judge.key_env} holds a line break, or another character that cannot be "
                "sent. Set the variable to the key alone."
            )

    def check(self, problems: Sequence[Problem], has_turns: bool) -> None:
        refuse_unknown_fields(self.judge.prompt, problems)

    def __call__(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]:
        prompts = [judge_prompt(self.judge.prompt, trajectory) for trajectory in trajectories]
        return asyncio.run(self._grade_all(prompts, trajectories))

    async def _grade_all(self, prompts: list[str], trajectories: Sequence[Trajectory]) -> list[RewardResult]:
        places = asyncio.Semaphore(self.concurrency)

        async def grade(prompt: str, trajectory: Trajectory) -> RewardResult:
            try:
                async with places:
                    reply = await self._ask(client, prompt)
            except NoVerdict as error:
                return RewardResult(None, str(error))
            if (verdict := read_verdict(reply, trajectory)) is None:
                return RewardResult(None, f"the judge gave no score of its own: {self._quote(reply)}")
            return as_result(verdict, {})

        async with openai.AsyncOpenAI(
            base_url=self.judge.base_url,
            api_key=self._key or "EMPTY",  # the client needs one, and would else take OPENAI_API_KEY
            max_retries=RETRIES,
            timeout=None,  # the client's limit is for each read, and ours for the whole reply
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        ) as client:
            return await asyncio.gather(*map(grade, prompts, trajectories))

    async def _ask(self, client: openai.AsyncOpenAI, prompt: str) -> str:
        url = self.judge.base_url
        try:
            async with asyncio.timeout(self.timeout):
                response = await client.chat.completions.with_raw_response.create(
                    model=self.judge.model,
                    messages=[{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}],
                    max_completion_tokens=self.judge.max_tokens or openai.omit,
                    extra_body=self.judge.extra_body,
                )
        except TimeoutError:
            raise NoVerdict(
                f"{url} gave no verdict within {self.timeout:g} s (the reward's `timeout`)"
            ) from None
        except openai.APIStatusError as error:
            raise NoVerdict(f"{url} answered {error.status_code}: {self._quote(error.body or '')}") from None
        except openai.OpenAIError as error:
            raise NoVerdict(f"{url} did not answer: {self._quote(error.__cause__ or error)}") from None
        try:
            choice = response.http_response.json()["choices"][0]
            content, is_cut = choice["message"]["content"], choice.get("finish_reason") == "length"
        except (ValueError, LookupError, TypeError, RecursionError):
            raise NoVerdict(f"the reply is no chat completion: {self._quote(response.text)}") from None
        if is_cut:
            raise NoVerdict("the judge was cut off before its verdict; raise reward.judge.max_tokens")
        return str(content or "")

    def _quote(self, text: object) -> str:
        """Shortens a server's text for an error, which is shown and stored."""
        words = str(text).split(maxsplit=QUOTED_CHARACTERS)[:QUOTED_CHARACTERS]
        shown = (word if not self._key or _is_harmless(word, self._key) else "***" for word in words)
        return " ".join(shown)[:QUOTED_CHARACTERS]


def _is_harmless(word: str, key: str) -> bool:
    """Says whether a word is plain and no part of the key, which a server may echo escaped, encoded or in part."""
    plain = re.fullmatch(r"\W*([A-Z]?[a-z_]{1,24}|[A-Z]{1,5}|[\d.]{1,7})\W*", word, re.ASCII)
    return bool(plain and plain[1].lower().strip(".") not in key.lower() and key.lower() not in word.lower())
