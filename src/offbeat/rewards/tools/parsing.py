"""This module reads the calls of a response and of a gold answer, more leniently than running a tool would."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offbeat.chat.call_forms import MAX_DEPTH, Call, as_call, listed, loose_calls
from offbeat.chat.calls import parse_reply
from offbeat.chat.literals import deeper_than

Tools = Sequence[Mapping[str, Any]] | None


class UnreadableGold(ValueError):
    """The gold is in none of the formats that `tool_call` reads."""


@dataclass(frozen=True)
class OneOf:
    """This is a gold value in BFCL's form: any of the alternatives is right, and "" means it may be left out."""

    alternatives: list[Any]

    @property
    def optional(self) -> bool:
        return "" in self.alternatives or not self.alternatives


def predicted_calls(response: str, tools: Tools = None) -> list[Call]:
    """Reads the calls in any family's form, closed or not, or else any JSON that names a function, or `[f(x=1)]`."""
    reply = parse_reply(response, tools)
    if reply.calls or "<response>" in reply.content:
        return reply.calls
    return loose_calls(reply.content)


def gold_calls(gold: str, tools: Tools = None) -> list[Call]:
    """Reads the gold calls from any form that a response may have, or from BFCL's `ground_truth`."""
    try:
        value = json.loads(gold)
    except (ValueError, RecursionError):
        calls = predicted_calls(gold, tools)
        readable = bool(calls) or "<response>" in gold
    else:
        calls, readable = [_as_bfcl_call(item) or as_call(item) for item in listed(value)], True
    if not readable or any(call.name is None for call in calls):
        raise UnreadableGold("the gold is not tool calls as JSON, in <tool_call> tags or in BFCL's form")
    return calls


def implied_tools(calls: list[Call]) -> list[dict[str, Any]]:
    """Writes schemas that say which gold arguments are strings, for a problem whose tools are only in its prompt."""
    strings: dict[str | None, dict[str, Any]] = {}
    for call in calls:
        keys = [key for key, value in call.arguments.items() if _is_string(value)]
        strings.setdefault(call.name, {}).update({key: {"type": "string"} for key in keys})
    return [{"name": name, "parameters": {"properties": keys}} for name, keys in strings.items()]


def _is_string(value: Any) -> bool:
    if not isinstance(value, OneOf):
        return isinstance(value, str)
    return any(value.alternatives) and all(isinstance(one, str) for one in value.alternatives)


def _as_bfcl_call(value: Any) -> Call | None:
    if not isinstance(value, dict) or deeper_than(value, MAX_DEPTH) or len(value := _filled(value)) != 1:
        return None
    [(name, arguments)] = value.items()
    if not isinstance(arguments, dict) or not all(isinstance(item, list) for item in arguments.values()):
        return None
    return Call(name, _with_alternatives(arguments))


def _filled(value: Any) -> Any:
    """Removes the nulls with which Parquet pads. BFCL's own stand in lists."""
    if isinstance(value, dict):
        return {key: _filled(item) for key, item in value.items() if item is not None}
    return list(map(_filled, value)) if isinstance(value, list) else value


def _with_alternatives(value: Any) -> Any:
    """Wraps the values of every dict, at any depth, in `OneOf`, since BFCL writes each as a list of alternatives."""
    if isinstance(value, dict):
        listed = {key: item if isinstance(item, list) else [item] for key, item in value.items()}
        return {key: OneOf(_with_alternatives(items)) for key, items in listed.items()}
    return [_with_alternatives(item) for item in value] if isinstance(value, list) else value
