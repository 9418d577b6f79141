"""These are the kinds of value that the keys of several sections take."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from offbeat.config.fields import convert, setting, shown, suggest
from offbeat.config.plugins import FROM_PYTHON, split_plugin
from offbeat.errors import InputError

NameOrFunction = str | Callable[..., Any]
PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]


def parse_model(value: Any, key: str) -> str | None:
    """Lets a run's folder stand for its final model."""
    name = None if value is None else convert(value, str, key)
    if name and os.path.isfile(Path(os.path.expanduser(name), "run.json")):  # noqa: PTH111, PTH113
        return str(Path(name, "model"))
    return name


def name_or_function(doc: str, *names: str) -> Any:
    """Declares a key that takes one of `names`, the first by default, or a user's function."""

    def parse(value: Any, key: str) -> Any:
        if callable(value) or value in names or split_plugin(value) or str(value).startswith(FROM_PYTHON):
            return value
        raise InputError(
            f"{key} cannot be {shown(value)}. {suggest(value, names)} Your own goes as my_file.py:function."
        )

    return setting(names[0], doc.format(", ".join(f"`{name}`" for name in names)), parse)
