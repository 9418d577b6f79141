"""This module describes a function to the model, and checks the arguments with which the model calls it."""

import contextlib
import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

Code = Callable[..., Any]
Schema = dict[str, Any]
Check = Callable[
    [dict[str, Any]], dict[str, Any]
]  # it returns the arguments to pass, or raises `BadArguments`


class BadArguments(ValueError):
    """The model's arguments do not suit the tool. The message is written for the model."""


def schema_of(function: Code) -> Schema:
    """Describes a function as transformers does. Pydantic describes the hints that transformers has no words for."""
    from transformers.utils import get_json_schema

    parameters, inner = _parameters(function), _innermost(function)
    hard = {name: _json_schema(one.annotation) for name, one in parameters.items() if _needs_pydantic(one)}
    plain = [one.replace(annotation=Any) if name in hard else one for name, one in parameters.items()]
    described = _stand_in(plain, _hints(function).get("return", inspect.Signature.empty))
    described.__name__ = getattr(inner, "__name__", type(inner).__name__)
    described.__doc__ = _docstring(function)
    schema = get_json_schema(described)["function"]
    properties = schema["parameters"]["properties"]
    properties |= {name: own | properties[name] for name, own in hard.items()}
    return schema


def check_by_hints(function: Code) -> Check:
    """Makes the check that converts arguments to a function's hints: "celsius" becomes `Unit.CELSIUS`."""
    import pydantic

    parameters = _parameters(function)
    kinds = [one.kind for one in inspect.signature(function).parameters.values()]
    fields: dict[str, Any] = {  # under names of ours, since a parameter may be called `json` or `_id`
        f"field{at}": (
            Any if one.annotation is one.empty else one.annotation,
            pydantic.Field(... if one.default is one.empty else None, alias=name),
        )
        for at, (name, one) in enumerate(parameters.items())
    }
    extra: Any = "ignore" if inspect.Parameter.VAR_KEYWORD in kinds else "forbid"
    config = pydantic.ConfigDict(extra=extra, arbitrary_types_allowed=True)
    model, fixed = pydantic.create_model("Arguments", __config__=config, **fields), _fixed(function)

    def check(arguments: dict[str, Any]) -> dict[str, Any]:
        # Null asks for a default of None, which people often hint as a bare `int`.
        given = {
            name: value
            for name, value in arguments.items()
            if not (value is None and name in parameters and parameters[name].default is None)
        }
        if taken := fixed & given.keys():
            raise BadArguments(f"{min(taken)}: Extra inputs are not permitted")
        try:
            valid = model.model_validate(given)
        except pydantic.ValidationError as error:
            raise BadArguments("; ".join(_fault(one["loc"], one["msg"]) for one in error.errors())) from None
        converted = dict(zip(parameters, (getattr(valid, name) for name in fields), strict=True))
        return {name: converted.get(name, value) for name, value in given.items()}

    return check


def check_by_schema(parameters: Schema) -> Check:
    """Makes the check that arguments follow a JSON schema. It raises if the schema is itself malformed."""
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(parameters)
    kind.check_schema(parameters)
    validator = kind(parameters, registry=referencing.Registry())  # so that no `$ref` is fetched

    def check(arguments: dict[str, Any]) -> dict[str, Any]:
        if faults := [_fault(one.absolute_path, one.message) for one in validator.iter_errors(arguments)]:
            raise BadArguments("; ".join(faults))
        return arguments

    return check


def without_references(schema: Schema) -> Schema:
    """Writes each definition where it is used, since most chat templates show only `properties`."""
    definitions = schema.get("$defs", {})

    def written(value: Any, within: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [written(item, within) for item in value]
        if not isinstance(value, dict):
            return value
        name = str(value.get("$ref", "")).removeprefix("#/$defs/")
        if name not in definitions:
            return {key: written(item, within) for key, item in value.items() if key != "$defs"}
        rest = {key: item for key, item in value.items() if key != "$ref"}
        return (
            {"type": "object"} | rest
            if name in within
            else written(definitions[name] | rest, (*within, name))
        )

    return written(schema, ())


def _fault(path: Any, message: str) -> str:
    return ": ".join(filter(None, [".".join(map(str, path)), message]))


def _innermost(function: Code) -> Code:
    """Looks through each `functools.partial` that has no name of its own."""
    is_bare = isinstance(function, functools.partial) and not hasattr(function, "__name__")
    return _innermost(function.func) if is_bare else function  # type: ignore[attr-defined]


def _docstring(function: Code) -> str | None:
    if isinstance(function, functools.partial):
        return vars(function).get("__doc__") or _docstring(function.func)
    is_object = not (
        inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__")
    )
    own = type(function).__call__.__doc__ if is_object else None
    return own or inspect.getdoc(function)


def _fixed(function: Code) -> set[str]:
    """Names the arguments that a `functools.partial` has set, which the model may neither see nor change."""
    return {*function.keywords, *_fixed(function.func)} if isinstance(function, functools.partial) else set()


def _hints(function: Code) -> dict[str, Any]:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    owner = function if inspect.isroutine(function) else type(function).__call__
    hints: dict[str, Any] = {}
    names = getattr(owner, "__globals__", {})
    for name, hint in getattr(owner, "__annotations__", {}).items():
        with contextlib.suppress(
            NameError
        ):  # that of a fixed argument may be imported only for type checkers
            alone = types.SimpleNamespace(__annotations__={name: hint})
            hints |= typing.get_type_hints(alone, names, include_extras=True)
    return hints


def _parameters(function: Code) -> dict[str, inspect.Parameter]:
    """Gives the parameters that the model may set, with their hints evaluated."""
    hints, fixed = _hints(function), _fixed(function)
    return {
        name: one.replace(annotation=hints.get(name, one.annotation), kind=one.KEYWORD_ONLY)
        for name, one in inspect.signature(function).parameters.items()
        if name not in {*fixed, "self"} and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }


def _stand_in(parameters: list[inspect.Parameter], returns: Any) -> Any:
    def function() -> None:
        """This takes the place of a user's function."""

    hints = {one.name: one.annotation for one in parameters} | {"return": returns}
    function.__annotations__ = {
        name: hint for name, hint in hints.items() if hint is not inspect.Signature.empty
    }
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _needs_pydantic(parameter: inspect.Parameter) -> bool:
    def is_plain(hint: Any) -> bool:
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if origin in (list, dict, typing.Union, types.UnionType) or (origin is tuple and len(parts) > 1):
            return all(map(is_plain, parts))
        is_choice = origin is typing.Literal or isinstance(hint, enum.EnumType)
        return is_choice or hint in (str, int, float, bool, list, dict, tuple, type(None), Any)

    return parameter.annotation is not parameter.empty and not is_plain(parameter.annotation)


def _json_schema(hint: Any) -> Schema:
    import pydantic
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    schema = without_references(pydantic.TypeAdapter(hint).json_schema(schema_generator=Untitled))
    return {key: value for key, value in schema.items() if key != "title"}
