"""Reads and writes the JSON of OpenAI's chat completions."""

import json
import logging
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from offbeat.data.messages import as_prompt
from offbeat.data.problems import tool_schemas
from offbeat.errors import InputError
from offbeat.records import IMAGE_MARK, Message

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
_ROLES = ("system", "developer", "user", "assistant", "tool")
# These would change what is sampled, and so make the log-probs wrong. Each is listed with the values that do not.
_IGNORED: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str = ""


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    stop: _Stop | Annotated[list[_Stop], msgspec.Meta(max_length=64)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None
    seed: int | None = None
    n: int | None = None
    logprobs: bool | None = None
    return_token_ids: bool | None = None


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    stop: tuple[str, ...]
    max_tokens: int | None
    temperature: float | None
    seed: int | None
    stream: bool
    stream_usage: bool
    logprobs: bool
    return_token_ids: bool


@dataclass(frozen=True)
class ChatAnswer:
    message: Message
    finish_reason: str
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[tuple[str, float]]  # each token's text, with its log-prob


def read_request(data: bytes, warned: set[str]) -> ChatRequest:
    """Parse a request's body, or raise InputError. `warned` holds the ignored settings that were reported before."""
    try:
        plain = msgspec.json.decode(data)
        body = msgspec.convert(plain, _Body)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InputError(f"The request is not a chat completion request: {error}.") from None
    if body.n not in (None, 1):
        raise InputError(f"n is {body.n}, but a request gets one choice. Send several requests.")
    for name in _IGNORED.keys() - warned:
        if plain.get(name) not in (None, *_IGNORED[name]):
            warned.add(name)
            logging.getLogger("offbeat").warning("A request set %s, which the endpoint ignores.", name)
    names = {call.id: call.function.name for message in body.messages for call in message.tool_calls or ()}
    return ChatRequest(
        [_message(message, f"messages[{index}]", names) for index, message in enumerate(body.messages)],
        None if body.tool_choice == "none" else tool_schemas(body.tools, "The request"),
        (body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ()),
        body.max_completion_tokens or body.max_tokens,
        body.temperature,
        body.seed,
        bool(body.stream),
        bool(body.stream_options and body.stream_options.include_usage),
        bool(body.logprobs),
        bool(body.return_token_ids),
    )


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


def completion(answer: ChatAnswer, request: ChatRequest, head: dict[str, Any]) -> dict[str, Any]:
    choice = {"message": _on_the_wire(answer.message)} | _choice_end(answer, request)
    return (
        head
        | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}
        | _prompt(answer, request)
    )


def text_chunk(text: str, head: dict[str, Any], first: bool) -> dict[str, Any]:
    delta = {"content": text} | ({"role": "assistant"} if first else {})
    return _chunk(head, [{"index": 0, "delta": delta, "finish_reason": None}])


def last_chunks(
    answer: ChatAnswer, request: ChatRequest, head: dict[str, Any], sent: str
) -> list[dict[str, Any]]:
    """End a stream of which the text `sent` has gone out."""
    delta = _on_the_wire(answer.message)
    if sent:
        delta = {"content": delta["content"].removeprefix(sent)}
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    chunks = [_chunk(head, [{"delta": delta} | _choice_end(answer, request)]) | _prompt(answer, request)]
    return chunks + [_chunk(head, []) | {"usage": _usage(answer)}] * request.stream_usage


def error(message: str, code: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def _chunk(head: dict[str, Any], choices: list[dict[str, Any]]) -> dict[str, Any]:
    return head | {"object": "chat.completion.chunk", "choices": choices}


def _on_the_wire(message: Message) -> dict[str, Any]:
    calls = [
        call
        | {
            "function": call["function"]
            | {"arguments": json.dumps(call["function"]["arguments"], default=str)}
        }
        for call in message.get("tool_calls", ())
    ]
    return message | ({"tool_calls": calls, "content": message["content"] or None} if calls else {})


def _choice_end(answer: ChatAnswer, request: ChatRequest) -> dict[str, Any]:
    tokens = [
        {"token": text, "logprob": value, "bytes": list(text.encode()), "top_logprobs": []}
        for text, value in answer.logprobs
    ]
    choice = {
        "index": 0,
        "finish_reason": answer.finish_reason,
        "logprobs": {"content": tokens} if request.logprobs else None,
    }
    return choice | ({"token_ids": answer.token_ids} if request.return_token_ids else {})


def _prompt(answer: ChatAnswer, request: ChatRequest) -> dict[str, Any]:
    return {"prompt_token_ids": answer.prompt_ids} if request.return_token_ids else {}


def _usage(answer: ChatAnswer) -> dict[str, int]:
    read, wrote = len(answer.prompt_ids), len(answer.token_ids)
    return {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
