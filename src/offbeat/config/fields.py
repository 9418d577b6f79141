"""This module converts and checks each config value with msgspec, and words the errors."""

import contextlib
import dataclasses
import difflib
import math
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec

from offbeat.config.limits import LIMITS, refuse_over
from offbeat.config.renamed import OUR_NAME
from offbeat.errors import InputError

_BOUNDS = {">=": "at least", ">": "above", "<=": "at most", "<": "below"}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}


def setting(default: Any, doc: str, parse: Callable[[Any, str], Any] | None = None) -> Any:
    """Declares a config key. `doc` is its line in the manual, and `parse(value, key)` replaces `convert`."""
    metadata = {"doc": doc, "parse": parse}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def suggest(word: object, options: Iterable[str]) -> str:
    options = list(options)
    nearest = difflib.get_close_matches(str(word).lower(), options, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(options)}."


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


@dataclasses.dataclass(frozen=True)
class Section:
    """A section is a frozen dataclass of config keys, which converts and validates the values that it is given."""

    KEY: ClassVar[str] = ""  # the prefix of its dotted keys

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            key, value = self.KEY + field.name, getattr(self, field.name)
            parse = field.metadata["parse"]
            value = parse(value, key) if parse else convert(value, field.type, key)
            if key in LIMITS and value is not None:
                refuse_over(LIMITS[key], value, key)
            object.__setattr__(self, field.name, value)

    @classmethod
    def parse(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        names = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(value, Mapping):
            raise InputError(
                f"{cls.KEY.rstrip('.') or 'The config'} is {shown(value)}, but must be a mapping "
                f"with keys from: {', '.join(names)}."
            )
        for name in value:
            if name not in names:
                if name in OUR_NAME:
                    raise InputError(f"Unknown key {cls.KEY}{name}. In offbeat that is {OUR_NAME[name]}.")
                # Such as `lr` for `optim.lr`.
                nested = " or ".join(key for key, _ in walk(cls) if key.rpartition(".")[2] == str(name))
                near = suggest(name, names).replace("mean ", f"mean {cls.KEY}")
                raise InputError(
                    f"Unknown key {cls.KEY}{name}. {f'Did you mean {nested}?' if nested else near}"
                )
        return cls(**value)


def walk(section: type[Section]) -> Iterable[tuple[str, dataclasses.Field[Any]]]:
    """Yields every dotted key beneath a section, with its field."""
    for field in dataclasses.fields(section):
        yield section.KEY + field.name, field
        for kind in (field.type, *typing.get_args(field.type)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from walk(kind)


def convert(value: Any, kind: Any, key: str) -> Any:
    """Returns `value` as the annotated type `kind`, or raises an error that says what `key` takes."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else convert(value, arguments[0], key)
    if origin is Literal:  # msgspec 0.19 refuses a Literal that holds True or False
        if not any(type(value) is type(option) and value == option for option in arguments):
            options = [str(option).lower() for option in arguments]
            raise InputError(f"{key} cannot be {shown(value)}. {suggest(value, options)}")
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(convert(item, arguments[0], key) for item in items)
    if origin is None and issubclass(kind, Section):
        return kind.parse({} if value is True else value)
    base = arguments[0] if origin is Annotated else origin or kind
    builtin = _as_builtin(value, base)
    try:
        return msgspec.convert(builtin, kind)
    except (msgspec.ValidationError, UnicodeError) as error:  # the latter for half of a character
        if bound := re.search(r" ([<>]=?) (\S+)$", str(error)):  # "Expected `int` >= 1"
            raise InputError(
                f"{key} is {builtin}, but must be {_BOUNDS[bound[1]]} {float(bound[2]):g}."
            ) from None
        quote = " Put it in quotes." if base is str and value is not None else ""
        raise InputError(f"{key} is {shown(value)}, but must be {_KINDS[base]}.{quote}") from None


def _as_builtin(value: Any, kind: type) -> Any:
    """Turns paths, numerals in text and numpy's numbers, all of which msgspec refuses, into built-in values."""
    if kind is dict and isinstance(value, Mapping):
        return {str(name): item for name, item in value.items()}
    if kind in (int, float) and not isinstance(value, bool):
        if (number := finite_number(value)) is not None and kind is int and number.is_integer():
            return value if type(value) is int else int(number)
        return number
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def finite_number(value: Any) -> float | None:
    """Returns the value as a float, or None if it is no finite number: "0.5" gives 0.5, and "nan" gives None."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return number if math.isfinite(number := float(value)) else None
    return None
