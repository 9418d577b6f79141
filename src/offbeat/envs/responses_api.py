"""Translates OpenAI's Responses API into chat completions and back. Nothing is stored between requests."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from offbeat.envs.wire import ChatAnswer, ChatCompletions, Json, arguments_of, event, flat
from offbeat.errors import InputError

_RENAMED = {
    "max_output_tokens": "max_tokens",
    "reasoning.effort": "reasoning_effort",
    "text.verbosity": "verbosity",
}


class _Said(msgspec.Struct, tag="message"):
    role: str
    content: str | list[Json]


class _Call(msgspec.Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _Result(msgspec.Struct, tag="function_call_output"):
    call_id: str
    output: str | list[Json]


class _Text(msgspec.Struct):
    text: str


class _Reasoning(msgspec.Struct, tag="reasoning"):
    content: list[_Text] | None = None


class _Tool(msgspec.Struct, omit_defaults=True):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Body(msgspec.Struct):
    input: str | list[Json]
    instructions: str = ""
    tools: list[_Tool] = []
    tool_choice: str | _Tool = "auto"
    include: list[str] = []


def _messages(items: list[Json]) -> list[Json]:
    """Joins the items of each of the model's turns into one message."""
    messages: list[Json] = []

    def turn(lacking: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    typed = [item | {"type": item.get("type") or "message"} for item in items]
    for item in msgspec.convert(typed, list[_Said | _Call | _Result | _Reasoning]):
        match item:
            case _Said("assistant", content):
                turn("content")["content"] = content
            case _Said(role, content):
                messages.append({"role": role, "content": content})
            case _Call(call_id, name, arguments):
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                turn("").setdefault("tool_calls", []).append(call)
            case _Result(call_id, output):
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case _Reasoning(parts) if parts:
                turn("content")["reasoning_content"] = "\n".join(part.text for part in parts)
    return messages


class Responses(ChatCompletions):
    kind = "a request of the Responses API"

    def as_chat(self) -> Json:
        given = flat(self.body, "reasoning", "text")
        if given.keys() & {"previous_response_id", "conversation"}:
            raise InputError("The endpoint stores no responses. Send the whole conversation as input.")
        body, form = msgspec.convert(given, _Body), given.pop("text.format", None)
        read = (*_Body.__struct_fields__, "reasoning.summary")  # the thinking is returned whole
        chat = {_RENAMED.get(name, name): value for name, value in given.items() if name not in read}
        if chat.get("n", 1) != 1:
            raise InputError("A response has one choice. Leave n out.")
        items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        choice, tools = body.tool_choice, msgspec.to_builtins(body.tools)
        return chat | {
            "messages": system + _messages(items),
            "tools": [{key: value for key, value in tool.items() if key != "type"} for tool in tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "response_format": form | {"json_schema": form} if isinstance(form, dict) else form,
            "logprobs": "message.output_text.logprobs" in body.include,
        }

    def whole(self, answers: list[ChatAnswer]) -> Json:
        [answer] = answers
        read, wrote = len(answer.prompt_ids), len(answer.token_ids)
        usage = {
            "input_tokens": read,
            "output_tokens": wrote,
            "total_tokens": read + wrote,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        response = self._response("completed") | {"output": list(self._items(answer)), "usage": usage}
        return response | (cut if answer.finish_reason == "length" else {})

    def opening(self) -> Iterator[str]:
        yield self._event("created", response=self._response("in_progress"))

    def piece(self, index: int, text: str, first: bool) -> Iterator[str]:
        place = {"output_index": index, "item_id": f"msg_{self.id}", "content_index": 0}
        if first:
            yield self._event("output_item.added", output_index=index, item=self._said("in_progress"))
            yield self._event("content_part.added", **place, part=_part("", []))
        yield self._event("output_text.delta", **place, delta=text, logprobs=[])

    def ending(self, answers: list[ChatAnswer], sent: list[str]) -> Iterator[str]:
        response = self.whole(answers)
        for index, item in enumerate(response["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            if item["type"] == "message":
                [part], place = item["content"], place | {"content_index": 0}
                yield from self.piece(index, part["text"].removeprefix(sent[0]), first=not sent[0])
                yield self._event("output_text.done", **place, text=part["text"], logprobs=part["logprobs"])
                yield self._event("content_part.done", **place, part=part)
            elif item["type"] == "function_call":
                yield self._event("output_item.added", output_index=index, item=item | {"arguments": ""})
                yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
                whole = {"name": item["name"], "arguments": item["arguments"]}
                yield self._event("function_call_arguments.done", **place, **whole)
            else:
                yield self._event("output_item.added", output_index=index, item=item)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def _items(self, answer: ChatAnswer) -> Iterator[Json]:
        message = answer.message
        if thought := message.get("reasoning_content"):
            content = [{"type": "reasoning_text", "text": thought}]
            yield {"type": "reasoning", "id": f"rs_{self.id}", "summary": [], "content": content}
        if message["content"] or "tool_calls" not in message:
            status = "incomplete" if answer.finish_reason == "length" else "completed"
            yield self._said(status, _part(message["content"], answer.logprobs))
        for index, call in enumerate(message.get("tool_calls", ())):
            item = {"type": "function_call", "id": f"fc_{self.id}{index}", "status": "completed"}
            yield item | {
                "call_id": call["id"],
                "name": call["function"]["name"],
                "arguments": arguments_of(call),
            }

    def _said(self, status: str, *parts: Json) -> Json:
        return {
            "type": "message",
            "id": f"msg_{self.id}",
            "role": "assistant",
            "status": status,
            "content": parts,
        }

    def _response(self, status: str) -> Json:
        echoed = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        echoed |= {name: self.body[name] for name in echoed if self.body.get(name) is not None}
        head = {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
        }
        return head | echoed | {"status": status, "output": []}

    def _event(self, name: str, /, **fields: Any) -> str:
        return event({"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields)

    @functools.cached_property
    def _numbers(self) -> Iterator[int]:
        return itertools.count()


def _part(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
