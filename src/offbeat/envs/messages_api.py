"""Translates Anthropic's Messages API into chat completions and back."""

import json
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from offbeat.envs.wire import ChatAnswer, ChatCompletions, Json, arguments_of, event, flat
from offbeat.errors import InputError

_RENAMED = {"stop_sequences": "stop", "output_config.effort": "reasoning_effort"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Thinking(msgspec.Struct, tag="thinking"):
    thinking: str


class _Call(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _Result(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text] = ""
    is_error: bool | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Text | _Thinking | _Call | _Result]


class _Tool(msgspec.Struct):
    name: str
    input_schema: Json
    description: str | None = None


class _Choice(msgspec.Struct):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Body(msgspec.Struct):
    messages: list[_Message]
    system: str | list[_Text] = ""
    tools: list[_Tool] = []
    tool_choice: _Choice = msgspec.field(default_factory=_Choice)
    output_format: Json | None = None


def _text(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n".join(x.text for x in content if isinstance(x, _Text))


def _messages(given: _Message) -> Iterator[Json]:
    """Yields a message for each result that a message holds, and then one for the rest."""
    blocks = [] if isinstance(given.content, str) else given.content
    for result in (results := [one for one in blocks if isinstance(one, _Result)]):
        text = _text(result.content)
        text = f"Error: {text}" if result.is_error and not text.startswith("Error") else text
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
    calls = [
        {"id": x.id, "function": {"name": x.name, "arguments": x.input}}
        for x in blocks
        if isinstance(x, _Call)
    ]
    thought = "\n".join(one.thinking for one in blocks if isinstance(one, _Thinking)) or None
    if (text := _text(given.content)) or not results:
        yield {"role": given.role, "content": text, "tool_calls": calls, "reasoning_content": thought}


class Messages(ChatCompletions):
    kind = "a request of the Messages API"

    def as_chat(self) -> Json:
        given = flat(self.body, "thinking", "output_config")
        body, thinking = msgspec.convert(given, _Body), given.pop("thinking.type", None)
        if thinking not in (None, "adaptive", "disabled"):
            raise InputError("The endpoint keeps no budget for thinking. Use the type adaptive or disabled.")
        self._shows_thinking = thinking == "adaptive" and given.pop("thinking.display", None) != "omitted"
        form = given.pop("output_config.format", body.output_format)
        chat = {
            _RENAMED.get(name, name): value
            for name, value in given.items()
            if name not in _Body.__struct_fields__
        }
        if chat.get("n", 1) != 1:
            raise InputError("A message has one choice. Leave n out.")
        if thinking == "disabled":
            chat["reasoning_effort"] = "none"
        system, choice = [_Message("system", _text(body.system))] if body.system else [], body.tool_choice
        return chat | {
            "messages": [one for message in system + body.messages for one in _messages(message)],
            "tools": [
                {"name": x.name, "description": x.description, "parameters": x.input_schema}
                for x in body.tools
            ],
            "tool_choice": _CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": form | {"json_schema": form} if isinstance(form, dict) else form,
        }

    def whole(self, answers: list[ChatAnswer]) -> Json:
        [answer] = answers
        message, blocks = answer.message, list[Json]()
        if self._shows_thinking and "reasoning_content" in message:
            blocks.append({"type": "thinking", "thinking": message["reasoning_content"], "signature": ""})
        if message["content"] or "tool_calls" not in message:
            blocks.append({"type": "text", "text": message["content"]})
        for call in message.get("tool_calls", ()):
            block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}
            blocks.append(block | {"input": json.loads(arguments_of(call))})
        return self._reply_of(len(answer.prompt_ids), len(answer.token_ids)) | {
            "content": blocks,
            "stop_reason": "stop_sequence" if answer.stop else _STOP_REASONS[answer.finish_reason],
            "stop_sequence": answer.stop,
        }

    def opening(self) -> Iterator[str]:
        yield event({"type": "message_start", "message": self._reply_of(0, 0)})

    def piece(self, index: int, text: str, first: bool) -> Iterator[str]:
        if first:
            yield _block_event("start", index, content_block={"type": "text", "text": ""})
        yield _block_event("delta", index, delta={"type": "text_delta", "text": text})

    def ending(self, answers: list[ChatAnswer], sent: list[str]) -> Iterator[str]:
        reply = self.whole(answers)
        for index, block in enumerate(reply["content"]):
            if block["type"] == "text":
                yield from self.piece(index, block["text"].removeprefix(sent[0]), first=not sent[0])
            elif block["type"] == "thinking":
                yield _block_event("start", index, content_block=block | {"thinking": ""})
                yield _block_event(
                    "delta", index, delta={"type": "thinking_delta", "thinking": block["thinking"]}
                )
            else:
                yield _block_event("start", index, content_block=block | {"input": {}})
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                yield _block_event("delta", index, delta=delta)
            yield _block_event("stop", index)
        ended = {name: reply[name] for name in ("stop_reason", "stop_sequence")}
        yield event({"type": "message_delta", "delta": ended, "usage": reply["usage"]})
        yield event({"type": "message_stop"})

    def _reply_of(self, read: int, wrote: int) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        usage = {"input_tokens": read, "output_tokens": wrote}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}


def _block_event(name: str, index: int, **fields: Any) -> str:
    return event({"type": f"content_block_{name}", "index": index} | fields)
