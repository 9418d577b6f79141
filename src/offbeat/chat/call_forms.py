"""This module reads what stands between a call's markers, in each family's form. Nothing is ever run."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from offbeat.chat.literals import (
    UNREADABLE,
    deeper_than,
    gemma_as_json,
    python_expression,
    python_value,
    typed,
)

MAX_DEPTH = 32  # of a call's arguments, since whatever compares or writes them recurses
MAX_JSON_ERRORS = 100  # in one text, since each costs a pass over it

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's name, to each parameter's name, to its JSON schema

_FENCE = re.compile(r"\A```(?:json|python)?|```\Z")
_JSON_START = re.compile(r'(?:\[\s*+)?\{\s*+"')
_PYTHON_START = re.compile(r"\[?\s*+(?:[\w.]++\(|\{\s*+')")
_NAME_KEY = re.compile(r'\{\s*+"name"\s*+:')
_FUNCTION = re.compile(r"<function=([^<>]*+)>(.*?)(?:</function>|\Z)", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>]*+)>\n?(.*?)(?:\n?</parameter>|\n?\Z)", re.DOTALL)
_GLM_NAME = re.compile(r"\s*+([\w.:/-]++)\s*+(?=<arg_key>|\Z)")
_GLM_ARGUMENT = re.compile(r"<arg_key>([^<>]*+)</arg_key>\s*+<arg_value>(.*?)(?:</arg_value>|\Z)", re.DOTALL)
_DSML_PARAMETER = re.compile(
    r'<｜DSML｜ ?parameter name="([^"<]*+)" string="(true|false)">(.*?)(?:</｜DSML｜ ?parameter>|\Z)',
    re.DOTALL,
)


@dataclass(frozen=True)
class Call:
    """A call of a tool. An attempt that cannot be read has no name, and an error to show the model."""

    name: str | None
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    closed: bool = True  # False when the text ends inside the call


def unreadable(error: str) -> Call:
    return Call(None, error=error)


def checked_call(name: Any, arguments: Any) -> Call:
    """Makes a call of a name and its arguments, which may still be JSON text, or says what is wrong with them."""
    if not isinstance(name, str) or not name.strip():
        return unreadable("The call has no name.")
    if isinstance(arguments, str) and arguments.strip():
        try:
            arguments = json.loads(arguments)
        except UNREADABLE as error:
            return unreadable(f"The arguments are not valid JSON: {_cause(error)}.")
    elif isinstance(arguments, str) or not arguments:
        arguments = {}
    if not isinstance(arguments, dict):
        return unreadable("The arguments are not a JSON object.")
    if deeper_than(arguments, MAX_DEPTH):
        return unreadable("The arguments are nested too deeply.")
    try:
        json.dumps([name, arguments], ensure_ascii=False).encode()
    except UnicodeError:  # half of a surrogate pair, which no tokenizer or file would take
        return unreadable("The call holds an escape that is no Unicode character.")
    return Call(name, arguments)


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it is too large or too deep"
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")


def as_call(value: Any) -> Call:
    """Reads `{"name": …, "arguments": …}`, which may say `parameters` or stand in OpenAI's wrapper."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        return unreadable("The call is not a JSON object.")
    return checked_call(value.get("name"), value.get("arguments", value.get("parameters")))


def listed(value: Any) -> list[Any]:
    """Returns the items of a list or the calls of an OpenAI message, and anything else as a list of one."""
    if isinstance(value, dict) and "tool_calls" in value:
        value = value["tool_calls"] or []
    return value if isinstance(value, list) else [value]


def loose_calls(text: str) -> list[Call]:
    """Reads `[f(x=1)]`, or every JSON object in the text that names a function. The list may be empty."""
    text = _unfenced(text)
    return python_calls(text) or _json_calls(text)


def _unfenced(text: str) -> str:
    return _FENCE.sub("", text.strip()).strip()


def _json_calls(text: str) -> list[Call]:
    calls, position, errors = [], 0, 0
    while errors < MAX_JSON_ERRORS and (start := _JSON_START.search(text, position)):
        try:
            value, position = json.JSONDecoder().raw_decode(text, start.start())
        except UNREADABLE as error:
            position, errors = max(start.end(), getattr(error, "pos", len(text))), errors + 1
            if _NAME_KEY.search(text, start.start(), position):
                calls.append(unreadable(f"The call is not valid JSON: {_cause(error)}."))
        else:
            # The arguments of a broken call may have a "name" too, and are not a second call.
            if not text.endswith(('"arguments":', '"arguments": '), 0, start.start()):
                calls += [call for call in map(as_call, listed(value)) if call.name is not None]
    return calls


def python_calls(text: str) -> list[Call]:
    """Reads calls written as `[f(x=1), g.h(y="a")]`, or as a dict in Python's quotes. The list may be empty."""
    if not _PYTHON_START.match(text):
        return []
    try:
        body = python_expression(text)
        return [_python_call(node) for node in (body.elts if isinstance(body, ast.List) else [body])]
    except UNREADABLE:
        return []


def _python_call(node: ast.expr) -> Call:
    if not isinstance(node, ast.Call):
        return as_call(python_value(node))
    if node.args or any(keyword.arg is None for keyword in node.keywords):
        return unreadable("Each argument must be given as name=value.")
    return checked_call(ast.unparse(node.func), {one.arg: python_value(one.value) for one in node.keywords})


def literal_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads the JSON of Qwen2.5, Qwen3 and Llama 3, or LFM2's Python. Without a call, it says what is wrong."""
    if calls := loose_calls(body):
        return calls
    if _PYTHON_START.match(body := _unfenced(body)):
        return [unreadable("The call is not valid Python with literal arguments.")]
    try:
        return [as_call(next(iter(listed(json.loads(body))), None))]
    except UNREADABLE as error:
        return [unreadable(f"The call is not valid JSON: {_cause(error)}.")]


def tagged_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads what is in `<tool_call>` tags, which Qwen3.5, GLM and the JSON form all use."""
    if body.lstrip().startswith("<function="):
        return function_calls(body.lstrip().removeprefix("<function="), schemas)
    if name := _GLM_NAME.match(body):
        return [_with_bare_values(name[1], body[name.end() :], _GLM_ARGUMENT, schemas)]
    return literal_calls(body, schemas)


def function_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads what follows Qwen3.5's `<function=`. Llama 3.1 may put JSON in the same tags."""
    return [
        checked_call(name.strip(), inside)
        if inside.lstrip().startswith("{")
        else _with_bare_values(name.strip(), inside, _PARAMETER, schemas)
        for name, inside in _FUNCTION.findall("<function=" + body)
    ] or [unreadable("The call has no name.")]


def _with_bare_values(name: str, text: str, argument: re.Pattern[str], schemas: Schemas) -> Call:
    if argument.sub("", text).strip():
        return unreadable("Each argument must stand in its own tags.")
    parameters = schemas.get(name, {})
    pairs = ((key.strip(), value) for key, value in argument.findall(text))
    return checked_call(name, {key: typed(value, parameters.get(key)) for key, value in pairs})


def gemma_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads Gemma 4's `call:add{a:3}`."""
    name, brace, rest = body.strip().removeprefix("call:").partition("{")
    try:
        return [checked_call(name.strip(), gemma_as_json(brace + rest))]
    except UNREADABLE:
        return [unreadable("The arguments cannot be read.")]


def mistral_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads Mistral's `add[ARGS]{"a": 3}`, or the JSON list of its older models."""
    if body.lstrip().startswith(("[", "{")) and not body.lstrip().startswith("[ARGS]"):
        return literal_calls(body, schemas)
    name, marker, arguments = body.partition("[ARGS]")
    if not marker:
        return [unreadable("The name must be followed by the arguments.")]
    return [checked_call(name.partition("[CALL_ID]")[0].strip(), arguments)]


def deepseek_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads DeepSeek V3.1's name and JSON. V3 writes `function` first, and the name on a line above fenced JSON."""
    name, _, arguments = body.partition("<｜tool▁sep｜>")
    if name.strip() == "function" and not arguments.lstrip().startswith("{"):
        name, _, arguments = arguments.partition("\n")
    return [checked_call(name.strip(), _unfenced(arguments))]


def dsml_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads the markup of DeepSeek V3.2 and V4, in which each parameter says whether it is a string."""
    name, _, inside = body.partition('">')
    if _DSML_PARAMETER.sub("", inside).strip():
        return [unreadable("Each argument must stand in its own tags.")]
    found = _DSML_PARAMETER.findall(inside)
    return [
        checked_call(name, {key: text if string == "true" else typed(text) for key, string, text in found})
    ]
