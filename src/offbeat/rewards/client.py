"""This module asks a judge or another hosted model. Its key appears in nothing that it returns or raises."""

import asyncio
import base64
import contextlib
import json
import os
import re
import urllib.parse
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, Self

import openai

from offbeat.config.api import Hosted
from offbeat.errors import InputError
from offbeat.records import Message
from offbeat.usercode.loop import start_loop

RETRIES = 5
QUOTED_CHARACTERS = 200  # of a server's text, in an error
_TELLING = 12  # characters in a row of a key, which no honest reply holds
_ABOUT_THE_PROMPT = re.compile(r"context.(length|window|size)|too long|content.(filter|policy)", re.I)


class NoReply(Exception):
    """The model could not be asked, or gave no chat completion."""


class PromptRefused(NoReply):
    """The server refused this conversation, for its length or its content, and may take others."""


@dataclass(frozen=True)
class Reply:
    message: Message  # as the server sent it, with text for `content`
    is_cut: bool
    tokens: int | None


class Client:
    """A client asks within `async with`. `limit` names the key that set its timeout."""

    def __init__(self, hosted: Hosted, timeout: float, concurrency: int, limit: str) -> None:
        self.hosted, self.timeout, self.concurrency, self._limit = hosted, timeout, concurrency, limit
        self._key = key = os.environ.get(hosted.key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(
                f"The key in {hosted.key_env} holds a line break, or another character that cannot be sent. "
                "Set the variable to the key alone."
            )
        # A stand-in such as "EMPTY" or "test" is no secret, and to hide that word would change honest answers.
        is_secret = len(key) >= (_TELLING if key.isalpha() else 6)
        forms = (key, base64.b64encode(key.encode()).decode(), key.encode().hex())
        pieces = (one[at : at + _TELLING] for one in forms for at in range(max(len(one) - _TELLING, 0) + 1))
        self._echo = re.compile("|".join(map(re.escape, pieces)), re.I) if is_secret else None

    async def __aenter__(self) -> Self:
        self._places = asyncio.Semaphore(self.concurrency)
        self._openai = openai.AsyncOpenAI(
            base_url=self.hosted.base_url,
            api_key=self._key or "EMPTY",  # the client needs one, and would else take OPENAI_API_KEY
            max_retries=RETRIES,
            timeout=None,  # the client's limit is for each read, and ours for the whole reply
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._openai.close()

    @contextlib.contextmanager
    def on_own_loop(self) -> Iterator[asyncio.AbstractEventLoop]:
        """Gives a loop on which any thread may have this client ask."""

        async def close() -> None:
            # The requests that are left would take a closed connection for a reason to retry.
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self.__aexit__()

        asyncio.run_coroutine_threadsafe(self.__aenter__(), loop := start_loop()).result()
        try:
            yield loop
        finally:
            asyncio.run_coroutine_threadsafe(close(), loop).result()
            loop.call_soon_threadsafe(loop.stop)

    @contextlib.asynccontextmanager
    async def asking(self) -> AsyncIterator[openai.AsyncOpenAI]:
        """Gives the API for one request, within the limits, and turns its failures into `NoReply`."""
        url = self.hosted.base_url
        try:
            async with self._places, asyncio.timeout(self.timeout):
                yield self._openai
        except TimeoutError:
            raise NoReply(f"{url} gave no reply within {self.timeout:g} s ({self._limit})") from None
        except openai.APIStatusError as error:
            kind = PromptRefused if _ABOUT_THE_PROMPT.search(str(error.body)) else NoReply
            raise kind(f"{url} answered {error.status_code}: {self.quote(error.body or '')}") from None
        except openai.OpenAIError as error:
            raise NoReply(f"{url} did not answer: {self.quote(error.__cause__ or error)}") from None

    async def ask(self, messages: list[Any], **fields: Any) -> Reply:
        """Sends the fields that are not None, with the config's `extra_body` on top."""
        fields |= self.hosted.extra_body or {}
        async with self.asking() as api:
            response = await api.chat.completions.with_raw_response.create(
                model=self.hosted.model,
                messages=messages,
                extra_body={name: value for name, value in fields.items() if value is not None},
            )
        try:
            body = json.loads(response.content, object_hook=self._without_key)
            choice, tokens = body["choices"][0], (body.get("usage") or {}).get("completion_tokens")
            if isinstance(content := choice["message"].get("content"), list):
                content = "".join(part.get("text", "") for part in content)
            message = choice["message"] | {"content": str(content or "")}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise NoReply(f"the reply is no chat completion: {self.quote(response.text)}") from None
        return Reply(
            message, choice.get("finish_reason") == "length", tokens if type(tokens) is int else None
        )

    def quote(self, text: object) -> str:
        """Shortens a server's text for an error, which is shown and stored. Only its plain words are kept."""
        words = str(text).split(maxsplit=QUOTED_CHARACTERS)[:QUOTED_CHARACTERS]
        shown = (word if not self._key or _is_harmless(word, self._key) else "***" for word in words)
        return " ".join(shown)[:QUOTED_CHARACTERS]

    def _without_key(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Hides each word of a reply that holds a piece of the key, and leaves the rest as it is."""

        def hidden(word: re.Match[str]) -> str:
            plain = urllib.parse.unquote(word[0]).replace("\\", "")
            return "***" if self._echo and self._echo.search(plain) else word[0]

        return {
            name: re.sub(r"[^\s\"']{6,}", hidden, value) if isinstance(value, str) else value
            for name, value in fields.items()
        }


def _is_harmless(word: str, key: str) -> bool:
    """Says whether a word is plain and no part of the key, which a server may echo escaped, encoded or in part."""
    plain = re.fullmatch(r"\W*([A-Z]?[a-z_]{1,24}|[A-Z]{1,5}|[\d.]{1,7})\W*", word, re.ASCII)
    return bool(plain and plain[1].lower().strip(".") not in key.lower() and key.lower() not in word.lower())
