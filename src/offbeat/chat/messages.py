"""This module builds and changes lists of chat messages."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from offbeat.chat.calls import Call, parameters_of
from offbeat.records import IMAGE_MARK, Message

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates and data sets use each of these

# Given a call's own id if it has one, its tool and its number in the conversation, it returns the id to write.
IdStyle = Callable[[str | None, str, int], str | None]


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Puts a system message first, unless the row has its own."""
    if not system or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def thought_of(message: Message) -> str:
    """Returns the thinking that a turn holds beside its content."""
    return next((text for key in THOUGHT_KEYS if isinstance(text := message.get(key), str) and text), "")


def tool_call(name: Any, arguments: dict[str, Any], call_id: str | None = None) -> dict[str, Any]:
    """Writes a call as it stands in a message's `tool_calls`."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call | {"id": call_id} if call_id else call


def result_of(call: Call, content: str) -> Message:
    """Makes the message that answers a call. It repeats the call's id, if the model wrote one."""
    result = {"role": "tool", "name": call.name or "unknown", "content": content}
    return result | {"tool_call_id": call.id} if call.id else result


def leading_results(messages: Sequence[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] == "tool", messages))


def paired(messages: list[Message], style: IdStyle) -> list[Message]:
    """Gives each call an id in the template's style, and each result the id and the name of its call.

    A result belongs to the unanswered call that has its id, or else its name, or else to the first.
    """
    numbers, waiting, changed = itertools.count(), [], []
    for message in messages:
        if message["role"] == "assistant":
            waiting = [
                (call.get("id"), function, style(call.get("id"), function["name"], next(numbers)))
                for call in message.get("tool_calls") or ()
                for function in [call.get("function", call)]
            ]
            calls = [tool_call(one["name"], one.get("arguments", {}), new) for _, one, new in waiting]
            message = message | {"tool_calls": calls} if calls else message
        elif message["role"] == "tool" and waiting:
            by_id = [one for one in waiting if one[0] and one[0] == message.get("tool_call_id")]
            by_name = [one for one in waiting if one[1]["name"] == message.get("name")]
            waiting.remove(answered := (by_id or by_name or waiting)[0])
            _, function, new = answered
            message = message | {"name": function["name"]} | ({"tool_call_id": new} if new else {})
        changed.append(message)
    return changed


def without_stray_nulls(message: Message, tools: Sequence[dict[str, Any]]) -> Message:
    """Removes each null argument that the tool does not have, which a table has copied from another row's call."""
    if not message.get("tool_calls"):
        return message
    declared, calls = {tool.get("name"): parameters_of(tool) for tool in tools}, []
    for call in message["tool_calls"]:
        function = call.get("function", call)
        given = function.get("arguments") or {}
        known = declared.get(function["name"], given)
        kept = {key: value for key, value in given.items() if value is not None or key in known}
        calls.append(tool_call(function["name"], kept, call.get("id")))
    return message | {"tool_calls": calls}


def outline(messages: list[Message], marker: str, most_calls: int | None = None) -> list[Message]:
    """Puts a marker in the place of each of the model's turns, inside the calls that its results answer.

    A template writes the same around the marker as around the turn, and cannot trip over what the model wrote.
    """
    changed = [
        message | {key: _plain(message.get(key)) for key in ("name", "tool_call_id") if key in message}
        for message, following in itertools.pairwise([*messages, {"role": ""}])
        if not message["role"] == following["role"] == "assistant"  # a prompt may have begun the turn
    ]
    for at, message in enumerate(changed):
        if message["role"] == "assistant":
            results = leading_results(changed[at + 1 :])[:most_calls]
            calls = [
                tool_call(one.get("name") or "unknown", {"a": marker}, one.get("tool_call_id"))
                for one in results
            ]
            changed[at] = {"role": "assistant"} | (
                {"content": "", "tool_calls": calls} if calls else {"content": marker}
            )
    return changed


def _plain(name: Any) -> str:
    """Makes a name or an id that the model chose safe to stand in a template."""
    return re.sub(r"[^\w.:-]", "", str(name or ""))[:128]


def without_images(message: Message) -> Message:
    """Drops the pictures that travel with a result until it is shown. Their marks stay in its text."""
    return {key: value for key, value in message.items() if key != "images"}


def with_marks(messages: list[Message], count: int) -> list[Message]:
    """Puts the places for a problem's pictures at the start of its first user message, unless it has its own."""
    if any(IMAGE_MARK in message["content"] for message in messages):
        return messages
    first = next((at for at, message in enumerate(messages) if message["role"] == "user"), len(messages) - 1)
    return [
        message | {"content": IMAGE_MARK * count + message["content"]} if at == first else message
        for at, message in enumerate(messages)
    ]


def with_parts(message: Message) -> Message:
    """Turns the text of a message that shows pictures into the list of parts that chat templates read."""
    if IMAGE_MARK not in message["content"]:
        return message
    texts = message["content"].split(IMAGE_MARK)
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    return message | {"content": [part for part in parts if part.get("text") != ""]}


def with_pictures_written(message: Message, written: str) -> Message:
    """Turns a message's parts back into text, for a template that cannot show a picture there."""
    if isinstance(content := message["content"], str):
        return message
    return message | {"content": "".join(part.get("text", written) for part in content)}
