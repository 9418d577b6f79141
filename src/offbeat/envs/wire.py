"""Reads and writes the JSON of OpenAI's chat completions. The endpoint's other APIs are translated into these."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from offbeat.config.fields import shown
from offbeat.data.messages import as_prompt
from offbeat.data.problems import tool_schemas
from offbeat.errors import InputError
from offbeat.records import IMAGE_MARK, Message
from offbeat.samples import Truncation

Json = dict[str, Any]

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
_ROLES = ("system", "developer", "user", "assistant", "tool")
# A parameter that is no field of `_Body` is refused, unless it changes no answer, or has a value that changes none.
_HARMLESS = {
    *("model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "cache_salt"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
}
_NEUTRAL = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_tokens"), 0),
    **dict.fromkeys(("echo", "ignore_eos", "background", "continue_final_message"), False),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), True),
    "repetition_penalty": 1,
    "logit_bias": {},
    "modalities": ["text"],
    "verbosity": "medium",
    "truncation": "disabled",
}


class _Function(msgspec.Struct):
    name: str
    arguments: str | Json = "{}"


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str = ""


class _Message(msgspec.Struct):
    role: str
    content: str | list[Json] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _JsonSchema(msgspec.Struct):
    schema: Json = {}


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _Body(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolCall = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    stop: _Stop | Annotated[list[_Stop], msgspec.Meta(max_length=64)] = []
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1)] = 0
    top_p: _Share = 1.0
    min_p: _Share = 0.0
    seed: int | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] = 1
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] = 0
    return_token_ids: bool = False


@dataclass(frozen=True)
class ChatRequest:
    """This is a request in any of the APIs, once it has been checked."""

    messages: list[Message]
    tools: list[Json] | None
    forced: list[Json]  # the tools of which one must be called
    parallel: bool  # a turn may have several calls
    schema: Json | None  # of an answer that must be JSON
    stop: tuple[str, ...]
    max_tokens: int | None
    temperature: float
    truncation: Truncation | None
    seed: int | None
    n: int
    reasoning_effort: str | None
    chat_template_kwargs: Json
    stream: bool
    stream_usage: bool
    logprobs: bool
    top_logprobs: int
    return_token_ids: bool

    @property
    def is_constrained(self) -> bool:
        return bool(self.forced) or self.schema is not None


@dataclass(frozen=True)
class ChatAnswer:
    message: Message
    finish_reason: str
    stop: str | None  # the request's stop text that ended it
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[Json]  # from `token_logprob`, if they were asked for


def _request(plain: Json) -> ChatRequest:
    plain = {name: value for name, value in plain.items() if value is not None and name not in _HARMLESS}
    for name, value in plain.items():
        if name not in _Body.__struct_fields__ and value != _NEUTRAL.get(name):
            raise InputError(f"The endpoint cannot obey {name[:60]}={shown(value)}. Leave it out.")
    body = msgspec.convert(plain, _Body)
    names = {call.id: call.function.name for message in body.messages for call in message.tool_calls or ()}
    messages = [_message(message, f"messages[{index}]", names) for index, message in enumerate(body.messages)]
    tools = None if body.tool_choice == "none" else tool_schemas(body.tools, "The request")
    named = body.tool_choice.function.name if isinstance(body.tool_choice, _ToolCall) else None
    forced = [one for one in tools or () if body.tool_choice == "required" or one["name"] == named]
    if not forced and body.tool_choice not in ("auto", "none"):
        raise InputError("tool_choice forces a call of a tool that is not among the tools. Add it to them.")
    rule = Truncation(max(body.top_k, 0) or None, body.top_p if body.top_p < 1 else None, body.min_p or None)
    same = ("temperature", "seed", "n", "reasoning_effort", "chat_template_kwargs", "stream", "top_logprobs")
    return ChatRequest(
        messages,
        tools,
        forced,
        parallel=body.parallel_tool_calls and named is None,
        schema=_schema(body.response_format),
        stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        truncation=None if rule == Truncation() else rule,
        stream_usage=bool(body.stream_options and body.stream_options.include_usage),
        logprobs=body.logprobs or body.top_logprobs > 0,
        return_token_ids=body.return_token_ids,
        **{name: getattr(body, name) for name in same},
    )


def _schema(form: _Format | None) -> Json | None:
    if form is None or form.type != "json_schema":
        return {"type": "object"} if form and form.type == "json_object" else None
    if form.json_schema is None:
        raise InputError("response_format has the type json_schema. Put the schema under json_schema.schema.")
    return form.json_schema.schema


def _message(given: _Message, origin: str, names: dict[str, str]) -> Message:
    if given.role not in _ROLES:
        raise InputError(f"{origin} has the role {given.role[:60]!r}. Use one of: {', '.join(_ROLES)}.")
    message: Any = as_prompt(msgspec.to_builtins(given), origin)[0]
    if IMAGE_MARK in message["content"]:
        raise InputError(f"{origin} holds a picture, which is not text. The endpoint takes text alone.")
    if given.role == "tool":
        name = given.name or names.get(given.tool_call_id or "", "unknown")
        message |= {"name": name, "tool_call_id": given.tool_call_id or ""}
    return message


class ChatCompletions:
    """This reads one request and writes its reply. Another API is a subclass, which translates both."""

    kind = "a chat completion request"

    def __init__(self, data: bytes, model: str) -> None:
        self.model, self.id, self.created = model, secrets.token_hex(12), int(time.time())
        try:
            self.body = msgspec.json.decode(data, type=Json)
            self.request = _request(self.as_chat())
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise InputError(f"The request is not {self.kind}: {error}.") from None

    def as_chat(self) -> Json:
        return self.body

    def whole(self, answers: list[ChatAnswer]) -> Json:
        """Writes the reply to a request that is not streamed."""
        choices = [
            {"message": _on_the_wire(one.message)} | self._end(at, one) for at, one in enumerate(answers)
        ]
        return self._reply("chat.completion", choices) | self._prompt(answers) | {"usage": _usage(answers)}

    def opening(self) -> Iterator[str]:
        """Yields the events that open a stream."""
        for index in range(self.request.n):
            yield self._chunk({"index": index, "delta": {"role": "assistant", "content": ""}})

    def piece(self, index: int, text: str, first: bool) -> Iterator[str]:
        """Yields the events for a piece of one choice's text."""
        yield self._chunk({"index": index, "delta": {"content": text}})

    def ending(self, answers: list[ChatAnswer], sent: list[str]) -> Iterator[str]:
        """Yields the events that end a stream, in which each choice's text `sent` has gone out."""
        for index, answer in enumerate(answers):
            delta = _on_the_wire(answer.message)
            del delta["role"]
            if sent[index]:
                delta["content"] = delta["content"].removeprefix(sent[index])
            for place, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = place
            yield self._chunk({"delta": delta} | self._end(index, answer), **self._prompt(answers))
        if self.request.stream_usage:
            yield event(self._reply("chat.completion.chunk", []) | {"usage": _usage(answers)})
        yield "data: [DONE]\n\n"

    def _reply(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": f"chatcmpl-{self.id}", "created": self.created, "model": self.model}
        return head | {"object": kind, "choices": choices}

    def _chunk(self, choice: Json, **more: Any) -> str:
        return event(self._reply("chat.completion.chunk", [{"finish_reason": None} | choice]) | more)

    def _end(self, index: int, answer: ChatAnswer) -> Json:
        logprobs = {"content": answer.logprobs} if self.request.logprobs else None
        choice = {"index": index, "finish_reason": answer.finish_reason, "logprobs": logprobs}
        return choice | ({"token_ids": answer.token_ids} if self.request.return_token_ids else {})

    def _prompt(self, answers: list[ChatAnswer]) -> Json:
        return {"prompt_token_ids": answers[0].prompt_ids} if self.request.return_token_ids else {}


def event(data: Json) -> str:
    """Writes a server-sent event, which is named after its type if it has one."""
    return (f"event: {data['type']}\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n"


def error(message: str, code: str) -> Json:
    """Writes an error that the clients of OpenAI and of Anthropic can both read."""
    details = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return {"type": "error", "error": details}


def token_logprob(text: str, logprob: float) -> Json:
    return {"token": text, "logprob": logprob, "bytes": list(text.encode())}


def flat(body: Json, *sections: str) -> Json:
    """Gives the settings within some sections dotted names, so that each is either translated or refused."""
    found = {name: value for name, value in body.items() if name not in sections}
    for section in sections:
        inner = msgspec.convert(body.get(section) or {}, Json)
        found |= {f"{section}.{name}": value for name, value in inner.items()}
    return {name: value for name, value in found.items() if value is not None}


def arguments_of(call: Json) -> str:
    return json.dumps(call["function"]["arguments"], default=str)


def _on_the_wire(message: Message) -> Json:
    calls = [
        call | {"function": call["function"] | {"arguments": arguments_of(call)}}
        for call in message.get("tool_calls", ())
    ]
    return message | ({"tool_calls": calls, "content": message["content"] or None} if calls else {})


def _usage(answers: list[ChatAnswer]) -> dict[str, int]:
    read, wrote = len(answers[0].prompt_ids), sum(len(one.token_ids) for one in answers)
    return {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
