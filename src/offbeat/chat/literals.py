"""This module reads the values in a tool call, which models write as JSON, as Python or as bare text."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

# These are the errors that json and ast raise on text that they cannot read.
UNREADABLE = (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError)

# An escape such as "\d" would warn on the terminal, and `catch_warnings` is not safe in the rewards' threads.
_SOURCE = "<tool call>"
warnings.filterwarnings("ignore", module=_SOURCE)

_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
# A string that never closes is matched to the end, so that no text is scanned twice.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_BRACKET = re.compile(_STRING + r"|[\[\]{}]", re.DOTALL)
_PYTHON_STRING = re.compile(_STRING + r"|'(?:[^'\\]|\\.)*+'?", re.DOTALL)
_GEMMA_VALUE = re.compile(
    rf'<\|"\|>(?P<quoted>.*?)(?:<\|"\|>|\Z)|{_STRING}|(?P<bare>[^\s\[\]{{}},:"<][^\[\]{{}},:"<]*+)(?P<key>:)?',
    re.DOTALL,
)


def json_end(text: str, start: int = 0) -> int | None:
    """Returns where the first bracket after `start` closes, or None if it never does: `{"a": "}"} b` gives 10."""
    depth = 0
    for token in _BRACKET.finditer(text, start):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth <= 0 and token[0] in "]}":
            return token.end()
    return None


def python_expressions(text: str) -> list[ast.expr]:
    """Parses lines of Python without running them. A second try escapes line breaks in strings, as LFM2 leaves them."""
    try:
        lines = ast.parse(text, _SOURCE).body
    except SyntaxError:
        lines = ast.parse(
            _PYTHON_STRING.sub(lambda string: string[0].replace("\n", "\\n"), text), _SOURCE
        ).body
    expressions = [line.value for line in lines if isinstance(line, ast.Expr)]
    if len(expressions) < len(lines):
        raise SyntaxError("a statement is no expression")
    return expressions


def python_value(node: ast.expr) -> Any:
    """Returns a literal as JSON would hold it. JSON's `true`, `false` and `null` are read too."""
    value = ast.literal_eval(_JsonConstants().visit(node))
    return json.loads(json.dumps(value, default=_as_json))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _as_json(value: Any) -> Any:
    return sorted(value, key=repr) if isinstance(value, set) else repr(value)


def gemma_as_json(text: str) -> str:
    """Rewrites Gemma 4's notation: `{a:<|"|>x<|"|>,b:None}` gives `{"a":"x","b":null}`."""

    def rewrite(value: re.Match[str]) -> str:
        if value["key"]:
            return json.dumps(value["bare"].strip()) + ":"
        if value["bare"]:
            return json.dumps(typed(value["bare"].strip()))
        return value[0] if value["quoted"] is None else json.dumps(value["quoted"])

    return _GEMMA_VALUE.sub(rewrite, text)


def typed(text: str, schema: Any = None) -> Any:
    """Reads bare text by its JSON schema: "3" stays "3" for a string, and is 3 for an integer or with no schema."""
    allowed = _allowed_types(schema)
    if allowed == {"string"}:
        return text
    value = _value(text)
    if "string" in allowed:
        kind = _TYPES.get(type(value))
        return value if kind in allowed or (kind == "integer" and "number" in allowed) else text
    if isinstance(value, str) and allowed & {"integer", "number"}:
        for number in (int, float):  # JSON refuses 007 and .5
            with contextlib.suppress(ValueError):
                return number(value)
    return value


def _value(text: str) -> Any:
    bare = text.strip()
    if bare in _CONSTANTS:
        return _CONSTANTS[bare]
    with contextlib.suppress(*UNREADABLE):
        return json.loads(bare)
    if bare.startswith(("[", "{")):  # some of Qwen's templates print lists and dicts as Python does
        with contextlib.suppress(*UNREADABLE):
            [literal] = python_expressions(bare)
            return python_value(literal)
    return text


def _allowed_types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    names = [str(name).lower() for name in _items(schema.get("type"))]
    allowed = {"string" if name == "str" else name for name in names}
    allowed |= {_TYPES.get(type(choice), "string") for choice in _items(schema.get("enum"))}
    for option in _items(schema.get("anyOf")) + _items(schema.get("oneOf")):
        allowed |= _allowed_types(option)
    return allowed | {"null"} if schema.get("nullable") else allowed


def _items(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(deeper_than(item, depth - 1) for item in items)
