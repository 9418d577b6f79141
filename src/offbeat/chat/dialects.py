"""This module reads messages and tools as data sets and clients spell them, into the one form that templates read."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from offbeat.chat.call_forms import Call, as_call, listed
from offbeat.chat.calls import parse_reply
from offbeat.chat.messages import tool_call
from offbeat.config.fields import shown
from offbeat.errors import InputError
from offbeat.records import Message

_CALLING = ("function_call", "tool_call")  # roles whose text is a call, in ShareGPT's and ms-swift's files
_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALLING), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_WEIGHTS = ("loss_mask", "weight", "loss", "train", "training")


def standard_messages(items: Iterable[Any], text_of: Callable[[Any], str], origin: str) -> list[Message]:
    """Reads messages. `text_of` turns a message's content, which may be a list of parts, into text."""
    messages: list[Message] = []
    for item in items:
        role, message = _message(item, text_of, origin)
        last = messages[-1] if messages else {}
        if (
            role in _CALLING and last.get("role") == "assistant"
        ):  # the turn's text and its other calls came first
            message |= {"content": "\n\n".join(filter(None, [last["content"], message["content"]]))}
            message = (
                messages.pop() | message | {"tool_calls": last.get("tool_calls", []) + message["tool_calls"]}
            )
        elif role == "developer" and last.get("role") == "system":  # most templates show one system message
            message = messages.pop() | {"content": f"{last['content']}\n\n{message['content']}"}
        messages.append(message)
    return messages


def _message(item: Any, text_of: Callable[[Any], str], origin: str) -> tuple[str, Message]:
    """Returns a message with the role that it came with."""
    # Parquet gives every message the keys of all the others, as nulls, and chat templates test for keys.
    given = dict(item) if isinstance(item, dict) else {}
    if {"from", "value"} <= given.keys() and given.get("role") is None:
        given |= {"role": given.pop("from"), "content": given.pop("value")}
    if not isinstance(given.get("role"), str) or not given.keys() & {
        "content",
        "tool_calls",
        "function_call",
    }:
        raise InputError(
            f"{origin} holds {shown(item)} where text or a {{role, content}} message should be. "
            "Fix it, or name another column with data.prompt_key."
        )
    message, role = {key: value for key, value in given.items() if value is not None}, given["role"].lower()
    cell, content = (
        message.pop("tool_calls", None) or message.pop("function_call", None),
        given.get("content"),
    )
    if role in _CALLING:
        cell, content = content, ""
        if isinstance(cell, str) and (reply := parse_reply(cell)).thinking:
            message["reasoning_content"] = reply.thinking
    if _ROLES.get(role, role) == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message |= {"role": _ROLES.get(role, role), "content": text_of(content)}
    if message["role"] == "tool" and "tool_call_id" in message:
        message["tool_call_id"] = str(message["tool_call_id"])
    calls = _calls(cell) if cell or role in _CALLING else []
    if error := next((call.error for call in calls if call.error), None):
        raise InputError(f"{origin} has a call that cannot be read: {shown(cell)}. {error}")
    if role in _CALLING and not calls:
        raise InputError(f"{origin} has a {role} message that holds no call: {shown(cell)}.")
    if calls:
        message["tool_calls"] = [tool_call(call.name, call.arguments, call.id) for call in calls]
    return role, message


def _is_data(content: Any) -> bool:
    """Tells a tool's own object or list from a list of parts."""
    if isinstance(content, list):
        return not all(isinstance(part, dict) and part.keys() & {"type", "text"} for part in content)
    return isinstance(content, dict) and bool(content)


def _calls(cell: Any) -> list[Call]:
    """Reads calls from their objects, whose arguments may be JSON text, or from text in any form."""
    try:
        value = json.loads(cell if isinstance(cell, str) else json.dumps(cell, default=str))
    except (ValueError, RecursionError):
        return parse_reply(str(cell)).calls
    return list(map(as_call, listed(value)))


def is_learned(turn: Message, origin: str) -> bool:
    """Says whether the data want a turn learned, as they do unless it has a key such as `weight: 0`."""
    for key in _WEIGHTS:
        value = {"0": 0, "1": 1, "false": 0, "true": 1}.get(str(turn.get(key, 1)).lower(), turn.get(key, 1))
        if value not in (0, 1):
            raise InputError(
                f"{origin} has a turn whose {key} is {shown(value)}. Use 1 to learn it, or 0 not to."
            )
        if not value:
            return False
    return True


def without_null_keys(schema: Any) -> Any:
    """Removes the nulls that mean nothing in a JSON schema. A file that has been through Arrow is full of them."""
    if isinstance(schema, list):
        return list(map(without_null_keys, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: item if key in ("default", "const") else without_null_keys(item)
        for key, item in schema.items()
        if item is not None or (key in ("default", "const") and "type" in schema)
    }
