"""This module reads a prompt from a cell, as text or as chat messages in one of their common spellings."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from offbeat.config.fields import shown
from offbeat.data.answers import cell_text
from offbeat.data.picture_cells import is_picture_part
from offbeat.data.rows import is_blank
from offbeat.errors import InputError
from offbeat.records import IMAGE_MARK, Message

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names


def decoded(cell: Any) -> Any:
    """Decodes a cell that holds messages or tools as JSON text, as a CSV must, and leaves others as they are."""
    if isinstance(cell, str) and cell.startswith("[") and cell[1:].lstrip("[ \n").startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def as_prompt(cell: Any, origin: str) -> str | list[Message]:
    if isinstance(cell, str) and '"content"' not in cell:
        return cell
    value = decoded(cell)
    if not isinstance(value, list | dict):
        return cell_text(value)
    if isinstance(value, list) and value and all(isinstance(turn, list) for turn in value):  # BFCL's turns
        if len(value) > 1:
            raise InputError(f"{origin} has {len(value)} turns to answer, but a problem has one. Remove it.")
        value = value[0]
    return [_message(item, origin) for item in (value if isinstance(value, list) else [value])]


def _message(item: Any, origin: str) -> Message:
    if isinstance(item, dict) and {"from", "value"} <= item.keys():
        item = {"role": item["from"], "content": item["value"]}
    role = item.get("role") if isinstance(item, dict) else None
    if not isinstance(role, str) or not item.keys() & {"content", "tool_calls"}:
        raise InputError(
            f"{origin} holds {shown(item)} where text or a {{role, content}} message should be. "
            "Fix it, or name another column with data.prompt_key."
        )
    # Parquet gives every message the keys of all the others, as nulls, and chat templates test for keys.
    message = {key: value for key, value in item.items() if value is not None}
    return message | {
        "role": _ROLES.get(role.lower(), role.lower()),
        "content": _text(item.get("content"), origin),
    }


def _text(content: Any, origin: str) -> str:
    if not isinstance(content, list | dict):
        return cell_text(content)
    if all(
        is_picture_part(part) or (isinstance(part, dict) and isinstance(part.get("text"), str))
        for part in content
    ):
        return "".join(
            IMAGE_MARK * len(list(run)) if are_pictures else "\n".join(part["text"] for part in run)
            for are_pictures, run in itertools.groupby(content, is_picture_part)
        )
    raise InputError(
        f"{origin} has a message that is not text: {shown(content)}. Keep only its text and pictures."
    )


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


def is_empty(prompt: str | list[Message]) -> bool:
    return is_blank(prompt) if isinstance(prompt, str) else all(is_blank(turn["content"]) for turn in prompt)


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Puts a system message first, unless the row has its own."""
    if not system or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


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


def prompt_identity(prompt: str | list[Message]) -> str:
    """Returns a key that is equal for repeats of a prompt, whatever their spacing, as text or as messages."""
    text = prompt if isinstance(prompt, str) else " ".join(turn["content"] for turn in prompt)
    return " ".join(text.split())
