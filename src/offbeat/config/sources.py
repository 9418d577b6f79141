"""This module reads the config values that say where rows come from."""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path, PurePath
from typing import Any

from offbeat.config.fields import shown
from offbeat.config.plugins import FROM_PYTHON, split_plugin
from offbeat.errors import InputError

# A file, folder, hub id or built-in task; {path, name, split} on the hub; rows in memory; or a generator of rows.
Source = str | dict[str, str] | list[dict[str, Any]] | Callable[..., Iterable[Any]]

ENDLESS_AFTER = 20_000  # rows of an iterator, which cannot say whether it ends
_LONGEST_LIST = 10**7


class _Endless:
    """This makes a generator function of an iterator, by keeping the rows that it has given."""

    __name__ = "generator"

    def __init__(self, rows: list[Any], rest: Iterator[Any]) -> None:
        self.rows, self.rest = rows, rest

    def __call__(self) -> Iterator[Any]:
        yield from self.rows
        for row in self.rest:
            self.rows.append(row)
            yield row


def snapshot(value: Any, depth: int = 64) -> Any:
    """Copies a row and all that it holds, since a generator may change the same objects for its next row."""
    if isinstance(value, Mapping) and depth:
        return {key: snapshot(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [snapshot(item, depth - 1) for item in value]
    # An array or a canvas is copied. A picture with a `format` came from a file, which a copy would forget.
    is_array = hasattr(value, "__array__") or hasattr(type(value), "__array_interface__")
    return copy.deepcopy(value) if is_array and not getattr(value, "format", None) else value


def is_generator(source: Any) -> bool:
    return callable(source) or (
        isinstance(source, str) and (bool(split_plugin(source)) or source.startswith(FROM_PYTHON))
    )


def _rows_of(value: Iterable[Any]) -> list[Any] | _Endless:
    if hasattr(value, "columns") and hasattr(value, "notna"):  # a pandas DataFrame, whose empty cells are NaN
        return value.astype(object).where(value.notna(), None).to_dict("records")  # type: ignore[attr-defined]
    if isinstance(value, Sized) and len(value) <= _LONGEST_LIST:
        if is_split(value):
            return list(map(without_padding, undecoded(value)))
        return list(value if isinstance(value, list | tuple) else map(snapshot, value))
    rest = map(snapshot, value)
    rows = list(itertools.islice(rest, 1 if isinstance(value, Sized) else ENDLESS_AFTER))
    return _Endless(rows, rest) if isinstance(value, Sized) or len(rows) == ENDLESS_AFTER else rows


def is_split(value: Any) -> bool:
    """Tells whether a value is a `datasets.Dataset`, such as one split of a `DatasetDict`."""
    return hasattr(value, "column_names") and not isinstance(value, Mapping)


def undecoded(split: Any) -> Any:
    """Makes a `datasets.Dataset` hand its pictures over as files' bytes, which are smaller than their pixels."""
    if getattr(split, "format", {"type": "unknown"})["type"] is not None:  # a transform expects PIL images
        return split
    split = copy.deepcopy(split)  # its table is shared, not copied
    for name, kind in split.info.features.items():
        kind = getattr(kind, "feature", kind)
        if name.lower() in ("image", "images") and type(kind).__name__ == "Image":
            kind.decode = False
    return split


def without_padding(row: Mapping[str, Any]) -> dict[str, Any]:
    """Removes the nulls from the calls and tools in a row from Arrow, which gives each the keys of all the others."""

    def cleaned(value: Any, inside: bool = False) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], dict | list):
            return [cleaned(item, inside) for item in value]
        if not isinstance(value, dict):
            return value
        inside = inside or ("name" in value and ("arguments" in value or "parameters" in value))
        return {key: cleaned(item, inside) for key, item in value.items() if not (inside and item is None)}

    return {name: cleaned(cell) for name, cell in row.items()}


def is_built_in_task(name: str) -> bool:
    """Tells whether a source names a task of ours. Data of the user's that is called `lookup` comes first."""
    return name == "arithmetic" or (
        name in ("lookup", "reverse", "shapes")
        and (not Path(name).exists() or Path(name, "run.json").exists())
    )


def _is_hub_set(value: Mapping[str, Any]) -> bool:
    return "path" in value and set(value) <= {"path", "name", "split"}


def parse_source(value: Any, key: str) -> Source | None:
    if value is None or isinstance(value, str | os.PathLike):
        return (value and os.fspath(value)) or None
    if callable(value):
        return value
    if isinstance(value, Mapping):
        if is_split(value.get("train")):
            return parse_source(value["train"], key)
        if _is_hub_set(value):
            return {name: str(part) for name, part in value.items() if part is not None}
    elif isinstance(value, Iterable):
        rows = _rows_of(value)
        if callable(rows) or all(isinstance(row, Mapping) for row in rows):
            return rows
    raise InputError(
        f"{key} is {shown(value)}, but must be a file, a folder, a built-in task, "
        "{path, name, split} of a hub set, rows that are dicts, or a function that yields them."
    )


def _set_name(source: Source) -> str:
    """Names an eval set: `math500/test.jsonl` is "math500", `held_out.csv` is "held_out", and rows are "eval"."""
    if not isinstance(source, str | dict) or is_generator(source):
        return "eval"
    path = PurePath(source if isinstance(source, str) else source["path"])
    stem = path.name.split(".")[0]
    generic = stem in ("test", "eval", "dev", "val", "valid", "validation", "train", "data")
    return (path.parent.name.strip(".") if generic else "") or stem or "eval"


def parse_eval_sets(value: Any, key: str) -> dict[str, Source]:
    if isinstance(value, Mapping) and "path" not in value:
        named = {str(name): parse_source(item, f"{key}.{name}") for name, item in value.items()}
        if any("/" in name or "\\" in name for name in named):
            raise InputError(f"{key}: the name of a set cannot hold a slash. Write {{name: path}}.")
        return {name: source for name, source in named.items() if source is not None}
    several = isinstance(value, list | tuple) and all(
        _is_hub_set(item) for item in value if isinstance(item, Mapping)
    )
    sets: dict[str, Source] = {}
    for item in value if several else [value]:
        if (source := parse_source(item, key)) is not None:
            name = _set_name(source)
            sets[f"{name}-{len(sets) + 1}" if name in sets else name] = source
    return sets
