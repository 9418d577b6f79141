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
    json_end,
    python_expressions,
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
_PARAMETER = re.compile(r"<parameter=(?P<key>[^<>]*+)>\n?(?P<value>.*?)(?:\n?</parameter>|\n?\Z)", re.DOTALL)
_GLM_NAME = re.compile(r"\s*+([\w.:/-]++)\s*+(?=<arg_key>|\Z)")
_GLM_ARGUMENT = re.compile(
    r"<arg_key>(?P<key>[^<>]*+)</arg_key>\s*+<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)", re.DOTALL
)
_PREFIX = r"(?:\w{1,16}+:|｜DSML｜ ?)?"  # of a tag, as in <atem:invoke> and <seed:tool_call>
_INVOKE = re.compile(rf'<{_PREFIX}invoke name="([^"<]*+)">(.*?)(?:</{_PREFIX}invoke>|\Z)', re.DOTALL)
_NAMED_PARAMETER = re.compile(
    rf'<{_PREFIX}parameter name="(?P<key>[^"<]*+)"(?: string="(?P<string>true|false)")?>'
    rf"(?P<value>.*?)(?:</{_PREFIX}parameter>|\Z)",
    re.DOTALL,
)
# MiniCPM5's tags count only in its own calls, since C#'s comments have them too. A value with a < stands in CDATA.
_CDATA = r"(?:(?!\]\]></param>|<!\[CDATA\[).)*+"
_PARAM = re.compile(
    r'<param name="(?P<key>[^"<]*+)">(?P<cdata><!\[CDATA\[)?+'
    rf'(?P<value>(?(cdata){_CDATA}|(?:(?!</param>|<param name=").)*+))(?(cdata)\]\]>)</param>',
    re.DOTALL,
)
_VALUE_OPENER = rf"<{_PREFIX}parameter[= ][^<>]*+>|<arg_value>"
_VALUE_CLOSER = rf"</{_PREFIX}parameter>|</arg_value>"
_VALUE = re.compile(
    rf"(?:{_VALUE_OPENER})(?:(?!{_VALUE_OPENER}|{_VALUE_CLOSER}).)*+(?:{_VALUE_CLOSER})"
    rf'|(?<=">)<!\[CDATA\[{_CDATA}\]\]>'
    r'|(?<=[:\[,])<\|"\|>(?:(?!<\|"\|>).)*+<\|"\|>',
    re.DOTALL,
)
VALUE_TAG = re.compile(f"{_VALUE_OPENER}|{_VALUE_CLOSER}")
TAG_IN_VALUE = "A value holds the tag of a value, so it is unclear where it ends."
WRAPPER = re.compile(
    rf"</?{_PREFIX}(?:(?:function|tool)_)?calls>|</?{_PREFIX}tool_call>|<｜tool▁calls▁(?:begin|end)｜>"
    r"|<\|tool_calls_section_(?:begin|end)\|>"
)
_KIMI_ID = re.compile(r"\Afunctions\.|:\d++\Z")


@dataclass(frozen=True)
class Call:
    """A call of a tool. An attempt that cannot be read has no name, and an error to show the model."""

    name: str | None
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    closed: bool = True  # False when the text ends inside the call
    id: str | None = field(default=None, compare=False)  # where the model has written one


def unreadable(error: str) -> Call:
    return Call(None, error=error)


def masked(text: str) -> str:
    """Blanks out each value that stands in tags, so that a closing tag inside it is not taken for the call's own."""
    return _VALUE.sub(lambda value: "_" * len(value[0]), text)


def checked_call(name: Any, arguments: Any, call_id: str | None = None) -> Call:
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
        json.dumps([name, arguments, call_id], ensure_ascii=False).encode()
    except UnicodeError:  # half of a surrogate pair, which no tokenizer or file would take
        return unreadable("The call holds an escape that is no Unicode character.")
    return Call(name, arguments, id=call_id or None)


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it is too large or too deep"
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")


def as_call(value: Any) -> Call:
    """Reads `{"name": …, "arguments": …}`, which may say `parameters` or `args`, or stand in OpenAI's wrapper."""
    if not isinstance(value, dict):
        return unreadable("The call is not a JSON object.")
    function = value["function"] if isinstance(value.get("function"), dict) else value
    arguments = next((function[key] for key in ("arguments", "parameters", "args") if key in function), None)
    call_id = value.get("id")
    return checked_call(function.get("name"), arguments, call_id if isinstance(call_id, str) else None)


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
    """Reads calls written as `[f(x=1), g.h(y="a")]`, one to a line, or as a dict in Python's quotes, if any."""
    if not _PYTHON_START.match(text):
        return []
    try:
        lines = [line.elts if isinstance(line, ast.List) else [line] for line in python_expressions(text)]
        return [_python_call(node) for nodes in lines for node in nodes]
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
        for name, inside in _elements(_FUNCTION, "<function=" + body)
    ] or [unreadable("The call has no name.")]


def invoke_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads what follows the `<invoke name="` of DeepSeek V4, Muse and MiniMax."""
    found = _elements(_INVOKE, '<invoke name="' + body)
    calls = [_with_bare_values(name, inside, _NAMED_PARAMETER, schemas) for name, inside in found]
    return calls or [unreadable("The call has no name.")]


def minicpm_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads what follows MiniCPM5's `<function name="`."""
    name, ended, inside = body.partition('">')
    return [
        _with_bare_values(name, inside, _PARAM, schemas) if ended else unreadable("The call has no name.")
    ]


def olmo_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads what is in `<function_calls>` tags: Olmo 3's lines of Python, or `<invoke>` tags."""
    before, marker, rest = body.partition('<invoke name="')
    return invoke_calls(rest, schemas) if marker and not before.strip() else literal_calls(body, schemas)


def _elements(element: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    """Returns the name and the inside of each element, whose values may hold its closing tag."""
    return [(found[1], text[slice(*found.span(2))]) for found in element.finditer(masked(text))]


def _with_bare_values(name: str, text: str, argument: re.Pattern[str], schemas: Schemas) -> Call:
    if argument.sub("", text).strip():
        return unreadable("Each argument must stand in its own tags.")
    parameters, arguments = schemas.get(name, {}), {}
    for found in argument.finditer(text):
        key, value, is_string = found["key"].strip(), found["value"], found.groupdict().get("string")
        if VALUE_TAG.search(value):
            return unreadable(TAG_IN_VALUE)
        if key in arguments:
            return unreadable("An argument is given twice.")
        schema = {"true": {"type": "string"}, "false": None, None: parameters.get(key)}[is_string]
        arguments[key] = typed(value, schema)
    return checked_call(name, arguments)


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
    name, _, call_id = name.partition("[CALL_ID]")
    return [checked_call(name.strip(), arguments, call_id.strip())]


def deepseek_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads DeepSeek V3.1's name and JSON. V3 writes `function` first, and the name on a line above fenced JSON."""
    name, _, arguments = body.partition("<｜tool▁sep｜>")
    if name.strip() == "function" and not arguments.lstrip().startswith("{"):
        name, _, arguments = arguments.partition("\n")
    return [checked_call(name.strip(), _unfenced(arguments))]


def kimi_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads Kimi K2's id and JSON. The id holds the name, as in `functions.add:0`."""
    call_id, marker, arguments = body.strip().partition("<|tool_call_argument_begin|>")
    if not marker:
        return [unreadable("The name must be followed by the arguments.")]
    return [checked_call(_KIMI_ID.sub("", call_id.strip()), arguments, call_id.strip())]


def any_calls(body: str, schemas: Schemas) -> list[Call]:
    """Reads a family that has no reader of its own: as JSON, as Python, or as each tool's name and then its JSON."""
    if calls := loose_calls(body):
        return calls
    names = "|".join(map(re.escape, sorted(schemas, key=len, reverse=True))) or "(?!)"
    head, position = re.compile(rf"(?<![\w-])({names})(?![\w-])[^{{}}]{{0,200}}+(?={{)"), 0
    while found := head.search(body, position):
        position = json_end(body, found.end()) or len(body)
        calls.append(checked_call(found[1], body[found.end() : position]))
    return calls or [unreadable("The call must name a tool, and give its arguments.")]
