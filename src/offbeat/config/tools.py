"""This module reads the entries of `tools`: functions, built-in tools, MCP servers, and schemas with a function."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from offbeat.config.fields import shown
from offbeat.config.plugins import FROM_PYTHON, split_plugin
from offbeat.errors import InputError

_FORMS = "my_file.py:name, python, {sql: FILE}, {mcp: [command, …]}, {mcp: URL} or {schema: {…}, fn: my_file.py:name}"


def parse_tools(value: Any, key: str) -> tuple[Any, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(_parse(item, key) for item in items if item is not None)


def _parse(item: Any, key: str) -> Any:
    if item == "python" or _is_code(item):
        return item
    match dict(item) if isinstance(item, Mapping) else None:
        case {"sql": str() | os.PathLike() as file, **rest} if not rest:
            return {"sql": os.fspath(file)}
        case {"mcp": str(url), **rest} if not rest and url.startswith(("http://", "https://")):
            return {"mcp": url}
        case {"mcp": str(line), **rest} if not rest:
            raise InputError(
                f"{key}: give the MCP server's command as a list, such as {json.dumps(line.split())}."
            )
        case {"mcp": [_, *_] as command, **rest} if not rest:
            return {"mcp": list(map(str, command))}
        case {"schema": Mapping() as schema, "fn": function, **rest} if not rest and _is_code(function):
            return {"schema": _parse_schema(schema, key), "fn": function}
    raise InputError(f"{key} holds {shown(item)}, but a tool is {_FORMS}, or in Python a function.")


def _is_code(value: Any) -> bool:
    return bool(
        callable(value) or split_plugin(value) or (isinstance(value, str) and value.startswith(FROM_PYTHON))
    )


def _parse_schema(given: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Takes OpenAI's schema of a function, with or without its wrapper, or Anthropic's."""
    schema = json.loads(json.dumps(given.get("function", given), default=str))
    if not isinstance(schema, dict) or not isinstance(schema.get("name"), str):
        raise InputError(
            f"{key}: the schema {shown(given)} has no name. Give it name, description and parameters."
        )
    parameters = (
        schema.get("parameters") or schema.get("input_schema") or {"type": "object", "properties": {}}
    )
    return {"name": schema["name"], "description": schema.get("description", ""), "parameters": parameters}


def function_of(entry: Any) -> Any:
    """Returns the function that an entry names, or None for a server or a built-in tool."""
    return entry.get("fn") if isinstance(entry, dict) else None if entry == "python" else entry


def map_files(change: Callable[[Any], Any], entry: Any) -> Any:
    """Applies `change` to the function or the database that an entry names."""
    if not isinstance(entry, dict):
        return entry if entry == "python" else change(entry)
    return {key: change(value) if key in ("fn", "sql") else value for key, value in entry.items()}
