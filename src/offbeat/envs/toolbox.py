"""This module loads the tools that the model may call, checks its calls, and reads what they return."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from offbeat.chat.calls import Call, parameters_of
from offbeat.chat.schemas import BadArguments, Check, Code, Schema, check_by_hints, check_by_schema, schema_of
from offbeat.data.picture_cells import is_picture_part, read_picture
from offbeat.errors import InputError
from offbeat.records import IMAGE_MARK
from offbeat.samples import Picture
from offbeat.usercode import CallFailed, load_plugin, name_of


@dataclasses.dataclass(frozen=True)
class Tool:
    """A tool is what the model is told of a function, the function, and the checks that its arguments pass through."""

    schema: Schema
    function: Code
    checks: tuple[Check, ...]

    @property
    def name(self) -> str:
        return self.schema["name"]

    def method_of(self, environment: Any) -> "Tool":
        return dataclasses.replace(self, function=getattr(environment, self.name))


def load_tools(entries: tuple[Any, ...]) -> list[Tool]:
    """Loads what the config's `tools` lists. A server runs until the job ends."""
    return [tool for entry in entries for tool in _load(entry)]


def _load(entry: Any) -> list[Tool]:
    match entry:
        case "python" | {"sql": _}:
            from offbeat.sandbox.tools import built_in

            return [describe(built_in(entry), "tools")]
        case {"mcp": server}:
            from offbeat.envs.mcp import connect

            return [_with_schema(schema, function) for schema, function in connect(server)]
        case {"schema": schema, "fn": function}:
            return [_with_schema(schema, load_plugin(function, "tools"))]
    return [describe(load_plugin(entry, "tools"), "tools")]


def describe(function: Code, key: str, name: str | None = None) -> Tool:
    """Makes a tool of a function's hints and docstring. `key` is its config key, for error messages."""
    try:
        return Tool(
            schema_of(function) | ({"name": name} if name else {}), function, (check_by_hints(function),)
        )
    except Exception as error:  # it has several kinds, and a type hint may raise anything
        hidden = " If it is no tool, start its name with _." * (key == "environment")
        raise InputError(
            f"{key}: {name_of(function)} cannot be described to the model: {_first_line(error)}. A tool "
            f"needs type hints, and a docstring whose `Args:` section describes each argument.{hidden}"
        ) from None


def _with_schema(schema: Schema, function: Code) -> Tool:
    try:
        checks = [check_by_schema(schema["parameters"])]
    except Exception as error:
        raise InputError(
            f"tools: the parameters of {schema['name']} are no JSON schema: {_first_line(error)}."
        ) from None
    try:
        with contextlib.suppress(ValueError):  # a function written in C may have no signature
            inspect.signature(function).bind(**dict.fromkeys(parameters_of(schema)))
            checks.append(check_by_hints(function))
    except TypeError as error:
        raise InputError(
            f"tools: {name_of(function)} cannot be called as the schema of {schema['name']} says: {error}. "
            "It gets each argument by name."
        ) from None
    return Tool(schema, function, tuple(checks))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".!")


def bind(call: Call, tools: Mapping[str, Tool]) -> functools.partial[Any]:
    """Gives the function that the model called with its arguments in place, or raises what the model should read."""
    if call.name is None or not call.closed:
        raise CallFailed(call.error or "the call is not closed")
    if call.name not in tools:
        raise CallFailed(f"there is no tool called {call.name}. The tools are: {', '.join(tools)}")
    arguments = copy.deepcopy(call.arguments)  # the messages keep their own
    try:
        for check in tools[call.name].checks:
            arguments = check(arguments)
    except BadArguments as error:
        raise CallFailed(f"{call.name} got wrong arguments. {error}") from None
    except Exception as error:  # a validator of the user's may raise anything
        raise CallFailed(f"{call.name} raised {type(error).__name__}: {error}") from None
    return functools.partial(tools[call.name].function, **arguments)


def content_of(result: Any) -> tuple[str, tuple[Picture, ...]]:
    """Gives what a tool returned as text, with a mark in the place of each of its pictures."""
    pictures: list[Picture] = []

    def marked(value: Any) -> Any:
        if _is_picture(value):
            pictures.append(read_picture(value, "the result"))
            return IMAGE_MARK
        if isinstance(value, dict):
            return {marked(key): marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(marked, value))
        return value.replace(IMAGE_MARK, "<image >") if isinstance(value, str) else value

    items = result if isinstance(result, list | tuple) else [result]
    has_pictures = any(map(_is_picture, _leaves(result)))
    if not has_pictures and not (items and all(map(_is_text_part, items))):
        return str(result), ()
    parts = [item["text"] if _is_text_part(item) else item for item in items]
    return "\n".join(map(str, map(marked, parts) if has_pictures else parts)), tuple(pictures)


def _leaves(value: Any, depth: int = 8) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple) and depth and not _is_picture(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _is_picture(value: Any) -> bool:
    """Knows a PIL image without importing Pillow, and a part as TRL and OpenAI write one."""
    if is_picture_part(value):
        return len(value) == 2 and bool(value.keys() & {"image", "image_url"})
    return hasattr(type(value), "getexif")


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"type", "text"} and value["type"] == "text"
