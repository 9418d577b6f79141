"""A hosted model takes the place of the renderer and the sampler, so that every kind of episode runs unchanged.

It takes messages and not ids. So the ids here are zeros that only count tokens, and the first of each stretch
carries that stretch's messages.
"""

import asyncio
import base64
import contextlib
import json
import logging
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from types import SimpleNamespace
from typing import Any

from offbeat import pictures
from offbeat.chat.calls import Call
from offbeat.chat.messages import (
    as_messages,
    paired,
    thought_of,
    tool_call,
    with_marks,
    with_parts,
    with_system,
)
from offbeat.config import Config
from offbeat.config.api import Api
from offbeat.config.schema import TRAINING_TOP_K
from offbeat.errors import InputError, RunError
from offbeat.records import Message, Problem, Trajectory
from offbeat.rewards.client import Client, NoReply, PromptRefused, Reply
from offbeat.samples import Picture, Request, Sample, Truncation

log = logging.getLogger("offbeat")

MAX_TOKENS = 4096  # where `rollout.max_tokens` is null
_TOKEN_CHARACTERS = 4  # an estimate, for the text that the server has not counted
_WAIT_SECONDS = 0.01  # for a reply, before the runner looks after the tools again
_SENT_BACK = (
    "content",
    "reasoning_content",
    "reasoning_details",
)  # some servers need a turn's thinking again


class _Stretch(int):
    """This id carries messages in the API's form, with the tools on offer or what was read from the model's turn."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    calls: Sequence[Call] = ()
    thought: str = ""
    text: str = ""  # the turn with its calls, as a local model would have written it


def _ids(messages: list[Message], tokens: int | None = None, **more: Any) -> list[int]:
    vars(first := _Stretch()).update(messages=messages, **more)
    return [first] + [0] * ((tokens or len(_estimate("".join(x["content"] for x in messages)))) - 1)


def _estimate(text: str, **_: Any) -> range:
    return range(math.ceil(len(text) / _TOKEN_CHARACTERS))


def _stretches(ids: Sequence[int]) -> list[_Stretch]:
    return [one for one in ids if isinstance(one, _Stretch)]


class HostedRenderer:
    """This has those parts of a `Renderer` that episodes use."""

    context, tokenizer = None, SimpleNamespace(encode=_estimate)

    def __init__(self, config: Config) -> None:
        if config.data.rendered:
            raise InputError(
                "data.rendered holds one model's chat format, and api takes messages. Remove one."
            )
        self.system = config.data.system_prompt

    def opening(self, problem: Problem) -> list[int]:
        messages = with_system(as_messages(problem.prompt), self.system)
        messages = paired(messages, lambda own, _, number: own or f"call_{number}")
        if problem.images:
            messages = _with_pictures(messages, problem.images)
        return _ids(list(map(_on_the_wire, messages)), 1, tools=problem.tools)

    def between(
        self, problem: Problem, last_id: int, messages: list[Message], then_model: bool = True
    ) -> list[int]:
        return _ids(list(map(_on_the_wire, messages)))

    def decode(self, token_ids: list[int], special: bool = False) -> str:
        return "".join(one.text for one in _stretches(token_ids))

    def text(self, sample: Sample) -> str:
        return self.decode(sample.token_ids)

    def read(self, context: list[int], sample: Sample, tools: Any) -> tuple[Message, list[Call]]:
        (turn,) = _stretches(sample.token_ids)
        return _as_message(turn), list(turn.calls)

    def fits(self, tokens: int) -> bool:
        return True

    def check_calls(self) -> None:
        """The server reads the calls."""


def replies(one: Trajectory) -> list[Message]:
    """Gives what followed the prompt as messages, which any model's chat template can write out."""
    return one.messages if one.env else list(map(_as_message, _stretches(one.token_ids)))


def _as_message(turn: _Stretch) -> Message:
    sound = [tool_call(call.name, call.arguments, call.id) for call in turn.calls if call.name]
    content = turn.messages[0]["content"] if len(sound) == len(turn.calls) else turn.text
    more = {"reasoning_content": turn.thought, "tool_calls": sound}
    return {"role": "assistant", "content": content} | {key: value for key, value in more.items() if value}


def _on_the_wire(message: Message) -> Message:
    """Keeps only the keys that every server knows, and writes each call's arguments as text."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls") or ()
    ]
    kept: Message = {key: message[key] for key in ("role", "content", "tool_call_id") if key in message}
    return kept | {"tool_calls": calls} if calls else kept


def _with_pictures(messages: list[Message], images: Sequence[Picture]) -> list[Message]:
    encoded = ((one.format.lower(), base64.b64encode(pictures.bytes_of(one)).decode()) for one in images)
    urls = ({"url": f"data:image/{kind};base64,{data}"} for kind, data in encoded)

    def filled(part: dict[str, Any]) -> dict[str, Any]:
        return {"type": "image_url", "image_url": next(urls)} if part["type"] == "image" else part

    return [
        one if isinstance(one["content"], str) else one | {"content": list(map(filled, one["content"]))}
        for one in map(with_parts, with_marks(messages, len(images)))
    ]


def _sample(reply: Reply, request: Request) -> Sample:
    calls, sent_back, texts = [], [], [reply.message["content"]]
    for number, given in enumerate(reply.message.get("tool_calls") or ()):
        name, written = str(given["function"]["name"]), given["function"].get("arguments") or "{}"
        written = written if isinstance(written, str) else json.dumps(written)
        call_id = given.get("id") or f"call_{len(request.prompt_ids)}_{number}"
        call = Call(None, error="the arguments are not a JSON object", closed=not reply.is_cut, id=call_id)
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(written), dict):
                call = Call(name, arguments, id=call_id)
        calls.append(call)
        function = {"name": name, "arguments": written if call.name else "{}"}  # a server may parse them
        sent_back.append(given | {"id": call_id, "type": "function", "function": function})
        texts.append(f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {written}}}</tool_call>')
    message = {key: reply.message[key] for key in _SENT_BACK if reply.message.get(key) is not None}
    message |= {"role": "assistant"} | ({"tool_calls": sent_back} if calls else {})
    text, most = "\n".join(filter(None, texts)), request.max_tokens
    tokens = most if reply.is_cut else min(reply.tokens or len(_estimate(text)), most)
    ids = _ids([message], tokens, calls=calls, text=text, thought=thought_of(reply.message))
    return Sample(ids, None, reply.is_cut)


class HostedSampler:
    """This has those parts of a `Sampler` that a runner uses. It sends one request for each seed."""

    def __init__(self, client: Client, loop: asyncio.AbstractEventLoop) -> None:
        self.client, self.loop = client, loop
        self.pending: dict[int, Future[list[Sample]]] = {}
        self.answered, self.refusals = 0, list[str]()

    def add(self, key: int, request: Request) -> None:
        async def group() -> list[Sample]:
            return await asyncio.gather(*(self._ask(request) for _ in request.seeds))

        self.pending[key] = asyncio.run_coroutine_threadsafe(group(), self.loop)

    def step(self) -> dict[int, list[Sample]]:
        done, _ = wait(self.pending.values(), _WAIT_SECONDS, FIRST_COMPLETED)
        return {key: self.pending.pop(key).result() for key, one in list(self.pending.items()) if one in done}

    def drawn(self, key: int) -> list[int]:
        return []

    def abort(self, key: int) -> None:
        self.pending.pop(key).cancel()

    async def _ask(self, request: Request) -> Sample:
        stretches, rule = _stretches(request.prompt_ids), request.truncation or Truncation()
        try:
            reply = await self.client.ask(
                [message for one in stretches for message in one.messages],
                tools=[{"type": "function", "function": one} for one in stretches[0].tools or ()] or None,
                max_completion_tokens=request.max_tokens,
                temperature=request.temperature,
                stop=list(request.stop) or None,
                top_p=rule.top_p,
                top_k=None if rule.top_k == TRAINING_TOP_K else rule.top_k,
                min_p=rule.min_p,
            )
        except PromptRefused as error:
            self.refusals.append(str(error))
            return _sample(Reply({"content": ""}, True, None), request)
        except NoReply as error:  # a baseline that counted these as wrong would only flatter the run
            raise RunError(f"api: {error}") from None
        self.answered += 1
        try:
            return _sample(reply, request)
        except (LookupError, TypeError, AttributeError):
            raise RunError("api: a reply has tool_calls that are not in OpenAI's form.") from None


@contextlib.contextmanager
def hosted_sampler(api: Api) -> Iterator[HostedSampler]:
    with (client := Client(api, api.timeout, api.concurrency, "api.timeout")).on_own_loop() as loop:
        yield (sampler := HostedSampler(client, loop))
    if refusals := sampler.refusals:
        if not sampler.answered:
            raise RunError(f"api: every request was refused. {refusals[0]}")
        log.warning("api: %d requests were refused, and count as cut off. %s", len(refusals), refusals[0])
