"""How a section of the config checks its own fields against their annotations and bounds."""

import contextlib
import dataclasses
import difflib
import math
import operator
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

from offbeat.errors import InputError

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}


def setting(default: Any, doc: str, **rules: Any) -> Any:
    """A field with its line in the config reference. `rules` are bounds, or a `parse` function."""
    metadata = {"doc": doc, **rules}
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
    """A frozen dataclass that converts and validates what it is given."""

    KEY: ClassVar[str] = ""  # the prefix of its dotted keys

    def __post_init__(self, *carried: Any) -> None:
        for field in dataclasses.fields(self):
            key, value = self.KEY + field.name, getattr(self, field.name)
            parse = field.metadata.get("parse")
            value = parse(value, key) if parse else convert(value, field.type, key)
            for bound, holds in _BOUNDS.items():
                limit = field.metadata.get(bound)
                if limit is not None and value is not None and not holds(value, limit):
                    raise InputError(f"{key} is {value}, but must be {bound.replace('_', ' ')} {limit}.")
            object.__setattr__(self, field.name, value)
        self.derive(*carried)
        self.validate()

    def derive(self, carried: Any = None) -> None:
        """Fill in the defaults that follow other keys.

        `carried` is the section's `InitVar`, by which `dataclasses.replace` tells what the original derived.
        """

    def validate(self) -> None:
        """Rules that span several fields."""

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
                raise InputError(f"Unknown key {cls.KEY}{name}. {cls._suggest_key(str(name))}")
        return cls(**value)

    @classmethod
    def _suggest_key(cls, name: str) -> str:
        nested = [key for key, _ in walk(cls) if key.rpartition(".")[2] == name]
        if nested:  # such as `lr` for `optim.lr`
            return f"Did you mean {' or '.join(nested)}?"
        names = [field.name for field in dataclasses.fields(cls)]
        return suggest(name, names).replace("mean ", f"mean {cls.KEY}")


def walk(section: type[Section]) -> Iterable[tuple[str, dataclasses.Field[Any]]]:
    """Every dotted key beneath a section, with its field."""
    for field in dataclasses.fields(section):
        yield section.KEY + field.name, field
        for kind in (field.type, *typing.get_args(field.type)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from walk(kind)


def convert(value: Any, kind: Any, key: str) -> Any:
    """`value` as the annotated type `kind`, or an error that says what `key` takes."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else convert(value, arguments[0], key)
    if origin is Literal:
        if not any(type(value) is type(option) and value == option for option in arguments):
            options = [str(option).lower() for option in arguments]
            raise InputError(f"{key} cannot be {shown(value)}. {suggest(value, options)}")
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(convert(item, arguments[0], key) for item in items)
    if origin is dict and isinstance(value, Mapping):
        return {str(name): item for name, item in value.items()}
    if origin is None and issubclass(kind, Section):
        return kind.parse({} if value is True else value)
    return _convert_scalar(value, origin or kind, key)


def _convert_scalar(value: Any, kind: type, key: str) -> Any:
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind in (int, float):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)
            if not isinstance(value, bool) and math.isfinite(number) and (kind is float or number % 1 == 0):
                return value if type(value) is kind else kind(number)
    elif isinstance(value, kind):
        return value
    quote = " Put it in quotes." if kind is str and value is not None else ""
    raise InputError(f"{key} is {shown(value)}, but must be {_KINDS[kind]}.{quote}")
