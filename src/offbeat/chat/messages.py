"""This module builds and changes lists of chat messages."""

from collections.abc import Sequence

from offbeat.chat.call_forms import Call
from offbeat.records import IMAGE_MARK, Message


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Puts a system message first, unless the row has its own."""
    if not system or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def result_of(call: Call, content: str) -> Message:
    return {"role": "tool", "name": call.name or "unknown", "content": content}


def call_and_results(argument: str, results: Sequence[tuple[str, str]]) -> list[Message]:
    """Makes up a turn that calls each named tool with this argument, and follows it with the given results."""
    calls = [
        {"id": f"{index:09d}", "type": "function", "function": {"name": name, "arguments": {"a": argument}}}
        for index, (name, _) in enumerate(results)  # Mistral's templates want ids of nine characters
    ]
    answers = [
        {"role": "tool", "name": name, "content": content, "tool_call_id": call["id"]}
        for call, (name, content) in zip(calls, results, strict=True)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *answers]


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
