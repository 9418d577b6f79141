"""This module has a vLLM server score token ids, through the `prompt_logprobs` of its completions."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import msgspec

from offbeat.config.api import DEFAULT_CONCURRENCY, Hosted
from offbeat.errors import InputError, RunError
from offbeat.rewards.client import Client, NoReply
from offbeat.rewards.parallel import in_background
from offbeat.samples import TrainSample

T = TypeVar("T")

_SECONDS = 600  # for one reply
_TRIED_TOKENS = 32


class _Token(msgspec.Struct):
    logprob: float
    decoded_token: str | None = None


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Token] | None]  # by id, for each token but the first


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


class _Model(msgspec.Struct):
    id: str
    root: str | None = None  # what the server loaded, if it was given another name
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class VllmTeacher:
    """This is a teacher behind a server. It is refused at once if it cannot score the ids of `tokenizer`."""

    def __init__(self, server: Hosted, tokenizer: Any) -> None:
        self.url, self.client = server.base_url, Client(server, _SECONDS, DEFAULT_CONCURRENCY, "the teacher")
        try:
            self.served = self._choose(server.model, self._run(self._models))
            self._check_tokens(tokenizer, server.model)
        except NoReply as error:
            raise InputError(f"teacher.base_url: {error}. It must be a vLLM server's /v1 address.") from None

    def logprobs(self, samples: Sequence[TrainSample]) -> list[list[float]]:
        try:
            rows = self._run(
                lambda: asyncio.gather(*(self._score(x.prompt_ids, x.token_ids) for x in samples))
            )
        except NoReply as error:
            raise RunError(f"The teacher failed: {error}. Resume the run when it answers again.") from None
        return [[token.logprob for token in row] for row in rows]

    def _choose(self, name: str, listed: list[_Model]) -> _Model:
        named = [one for one in listed if name in (one.id, one.root)]
        if not named and len(listed) != 1:
            names = self.client.quote(" ".join(one.id for one in listed))
            raise InputError(
                f"{self.url} serves several models ({names}), and none is teacher.model, {name}."
            )
        return (named or listed)[0]

    def _check_tokens(self, tokenizer: Any, name: str) -> None:
        """Has the server spell ids from all over the vocabulary, since it may hold another model than we think."""
        words = sorted((at, text.lstrip("Ġ▁")) for text, at in tokenizer.get_vocab().items())
        words = [(at, text) for at, text in words if text.isascii() and text.isalnum()]
        words = words[:: len(words) // _TRIED_TOKENS + 1]
        ids = [at for at, _ in words]
        for (at, text), token in zip(words, self._run(lambda: self._score(ids[:1], ids)), strict=True):
            if token.decoded_token is not None and token.decoded_token.strip().lstrip("Ġ▁") != text:
                raise InputError(
                    f"{self.url} serves a model whose tokens differ from those of {name}, such as token {at}. "
                    "Serve that model, or use `offbeat sample` with api, and then algorithm=sft."
                )

    async def _models(self) -> list[_Model]:
        async with self.client.asking() as api:
            return self._read(await api.get("/models", cast_to=bytes), _Models).data

    async def _score(self, prompt_ids: list[int], token_ids: list[int]) -> list[_Token]:
        # It cannot be asked to draw nothing. With 0, it scores the prompt's own tokens and no likelier ones.
        asked = {
            "model": self.served.id,
            "prompt": prompt_ids + token_ids,
            "max_tokens": 1,
            "prompt_logprobs": 0,
        }
        async with self.client.asking() as api:
            response = await api.post("/completions", body=asked, cast_to=bytes)
        found = self._read(response, _Completion).choices[0].prompt_logprobs[len(prompt_ids) :]
        tokens = [place[at] for place, at in zip(found, token_ids, strict=False) if place and at in place]
        if not len(tokens) == len(found) == len(token_ids):
            raise NoReply(f"{self.url} scored other tokens than it was sent")
        return tokens

    def _read(self, response: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(response, type=kind)
        except msgspec.DecodeError as error:
            raise NoReply(f"{self.url} did not answer as vLLM does: {error}") from None

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        async def connected() -> T:
            async with self.client:
                return await work()

        return in_background(lambda: asyncio.run(connected())).result()  # a notebook's thread has a loop
