"""This module describes users' functions to the model, and turns the model's calls into calls of them."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from offbeat.chat.calls import Call
from offbeat.errors import InputError
from offbeat.usercode import CallFailed, load_plugin, name_of

Code = Callable[..., Any]
Schema = dict[str, Any]


def load_tools(specs: tuple[Any, ...]) -> list[tuple[Schema, Code]]:
    """Loads what the config's `tools` lists, and gives each function with its schema."""
    return [(describe(tool, "tools"), tool) for tool in (load_plugin(spec, "tools") for spec in specs)]


def describe(function: Code, key: str) -> Schema:
    """Gives a function's JSON schema. `key` is the config key that it came from, for error messages."""
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)["function"]
    except Exception as error:  # it has several kinds, and a type hint may raise anything
        hidden = " If it is no tool, start its name with _." * (key == "environment")
        raise InputError(
            f"{key}: {name_of(function)} cannot be described to the model: {str(error).rstrip('.!')}. A tool "
            f"needs type hints, and a docstring whose `Args:` section describes each argument.{hidden}"
        ) from None


def bind(call: Call, functions: Mapping[str, Code]) -> Callable[[], Any]:
    """Gives the function that the model called with its arguments in place, or raises what the model should read."""
    if call.name is None or not call.closed:
        raise CallFailed(call.error or "the call is not closed")
    if call.name not in functions:
        raise CallFailed(f"there is no tool called {call.name}. The tools are: {', '.join(functions)}")
    return functools.partial(functions[call.name], **copy.deepcopy(call.arguments))  # messages keep their own
