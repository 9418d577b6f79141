"""This module reads tool calls from a response or a gold answer. Text is only ever parsed, never run."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from offbeat.rewards.text import after_thinking

MAX_DEPTH = 32  # of a call's arguments; matching recurses through them

_TAGGED = re.compile(r"<tool_call>(.*?)(?=</?tool_call>|\Z)", re.DOTALL)
_FENCE = re.compile(r"```(?:json|python)?")
_JSON_START = re.compile(r'(?:\[\s*)?\{\s*"')
_LOOKS_LIKE_CALL = re.compile(r'\{\s*"name"\s*:')


class UnreadableGold(ValueError):
    """The gold is in none of the formats that `tool_call` reads."""


@dataclass(frozen=True)
class Call:
    name: str | None  # None: an attempt at a call that cannot be read. It counts, and matches nothing.
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OneOf:
    """This is a gold value in BFCL's form: any of the alternatives is right, and "" means it may be left out."""

    alternatives: list[Any]

    @property
    def optional(self) -> bool:
        return "" in self.alternatives or not self.alternatives


def predicted_calls(response: str) -> list[Call]:
    """Reads the calls in `<tool_call>` tags, or without tags, JSON objects that name a function or `[f(x=1)]`."""
    text = after_thinking(response)
    if blocks := _TAGGED.findall(text):
        return [call for block in blocks for call in _calls_in(block) or [Call(None)]]
    if "<response>" in text:
        return []
    return _calls_in(text)


@lru_cache(maxsize=1024)
def gold_calls(gold: str) -> list[Call]:
    """Reads the gold calls from ToolRL's tagged text, from JSON, or from BFCL's `ground_truth`."""
    try:
        value = json.loads(gold)
    except (ValueError, RecursionError):
        tagged = "<tool_call>" in gold or "<response>" in gold
        calls = predicted_calls(gold) if tagged else _calls_in(gold) or [Call(None)]
    else:
        calls = [_as_bfcl_call(item) or _as_call(item) for item in _listed(value)]
    if any(call.name is None for call in calls):
        raise UnreadableGold("the gold is not tool calls as JSON, in <tool_call> tags or in BFCL's form")
    return calls


def _calls_in(text: str) -> list[Call]:
    text = _FENCE.sub("", text).strip()
    return _python_calls(text) or list(_json_calls(text))


def _json_calls(text: str) -> Iterator[Call]:
    position = 0
    while start := _JSON_START.search(text, position):
        try:
            value, position = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            position = max(start.end(), getattr(error, "pos", len(text)))
            if _LOOKS_LIKE_CALL.search(text, start.start(), position):
                yield Call(None)
        else:
            yield from (call for call in map(_as_call, _listed(value)) if call.name is not None)


def _python_calls(text: str) -> list[Call]:
    """Reads calls written as `[f(x=1), g.h(y="a")]`, as BFCL prompts for, or as a dict in Python's quotes."""
    if not re.match(r"\[?\s*(?:[\w.]+\(|\{\s*')", text):
        return []
    try:
        body = ast.parse(text, mode="eval").body
        return [_python_call(node) for node in (body.elts if isinstance(body, ast.List) else [body])]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return []


def _python_call(node: ast.expr) -> Call:
    if not isinstance(node, ast.Call):
        return _as_call(ast.literal_eval(node))
    if node.args:
        return Call(None)
    arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
    return _as_call({"name": ast.unparse(node.func), "arguments": arguments})


def _listed(value: Any) -> list[Any]:
    if isinstance(value, dict) and "tool_calls" in value:  # an OpenAI message
        value = value["tool_calls"] or []
    return value if isinstance(value, list) else [value]


def _as_call(value: Any) -> Call:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):  # OpenAI's wrapper
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return Call(None)
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict) or _deeper_than(arguments, MAX_DEPTH):
        return Call(None)
    return Call(value["name"], arguments)


def _as_bfcl_call(value: Any) -> Call | None:
    if not isinstance(value, dict) or len(value) != 1 or _deeper_than(value, MAX_DEPTH):
        return None
    [(name, arguments)] = value.items()
    if not isinstance(arguments, dict) or not all(isinstance(item, list) for item in arguments.values()):
        return None
    return Call(name, _with_alternatives(arguments))


def _with_alternatives(value: Any) -> Any:
    """Wraps the values of every dict, at any depth, in `OneOf`, since BFCL writes each as a list of alternatives."""
    if isinstance(value, dict):
        listed = {key: item if isinstance(item, list) else [item] for key, item in value.items()}
        return {key: OneOf(_with_alternatives(items)) for key, items in listed.items()}
    return [_with_alternatives(item) for item in value] if isinstance(value, list) else value


def _deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_deeper_than(item, depth - 1) for item in items)
