"""This module reads the names by which a config points to a user's own code, such as `file.py:function`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

# How config.yaml records a function that was passed in from Python, and so cannot be loaded again.
FROM_PYTHON = "python:"


def split_plugin(spec: object) -> tuple[Path, str] | None:
    """Splits `"mine.py:band"` into `(Path("mine.py"), "band")`, and returns None for any other form."""
    if not isinstance(spec, str):
        return None
    file, _, name = spec.rpartition(":")
    return (Path(file).expanduser(), name) if file.endswith(".py") and name.isidentifier() else None


def map_code(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to each function or class of a key that holds none, one, a list or a mapping of them."""
    if isinstance(value, dict):
        return {name: change(code) for name, code in value.items()}
    if isinstance(value, list | tuple):
        return [change(code) for code in value]
    return None if value is None else change(value)
