"""This module finds the columns of a set of rows by name, whatever their case and spacing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from offbeat.config.fields import shown
from offbeat.data.rows import MAX_COLUMNS, Row, column_name, is_blank, too_wide
from offbeat.errors import InputError

KeyPath = tuple[str, ...]  # ("reward_model", "ground_truth")


def _at(row: Any, path: KeyPath) -> Any:
    for key in path:
        if isinstance(row, dict):
            row = row.get(key)
        elif isinstance(row, list) and key.isdecimal() and int(key) < len(row):
            row = row[int(key)]
        else:
            return None
    return row


@dataclass(frozen=True)
class Column:
    """A column reads its cell from a row. It has a path for each name that rows give it, and none if it is absent."""

    paths: tuple[KeyPath, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.paths)

    def __call__(self, row: Row) -> Any:
        for path in self.paths:
            if not is_blank(cell := _at(row, path)):
                return cell
        return None


class Columns:
    def __init__(self, rows: Sequence[tuple[str, Row]], source: str) -> None:
        self.rows, self.source = rows, source
        self.names = list(dict.fromkeys(key for _, row in rows for key in row))
        if len(self.names) > MAX_COLUMNS:
            raise too_wide(source)

    def __str__(self) -> str:
        return ", ".join(name[:40] for name in self.names[:20]) + (", ..." if len(self.names) > 20 else "")

    def find(self, *names: str) -> Column:
        """Finds every column with one of these names. A dot in a name reaches inside a cell."""
        return Column(tuple(path for name in names for path in self._paths(name)))

    def named(self, name: str) -> Column:
        """Finds the column that a user named, and prefers an exact match to one in another case."""
        return Column(((name,),)) if name in self.names else self.find(name)

    def _paths(self, name: str) -> list[KeyPath]:
        if flat := _matches(name, self.names):
            return [(key,) for key in flat]
        outer, dot, inner = name.rpartition(".")
        paths = self._paths(outer) if dot else []
        return [(*path, key) for path in paths for key in _matches(inner, self._keys_inside(path))]

    def _keys_inside(self, path: KeyPath) -> list[str]:
        keys: dict[str, None] = {}
        for _, row in self.rows:
            if isinstance(cell := _at(row, path), dict | list):
                keys.update(dict.fromkeys(cell if isinstance(cell, dict) else map(str, range(len(cell)))))
        return list(keys)

    def is_filled(self, column: Column) -> bool:
        return bool(column) and any(column(row) is not None for _, row in self.rows)

    def require_agreement(self, column: Column, meaning: Callable[[Any], Any], key: str) -> None:
        """Asks the user to choose between the candidates for a column if they disagree on any row."""
        for origin, row in self.rows if len(column.paths) > 1 else ():
            cells = {".".join(path): cell for path in column.paths if not is_blank(cell := _at(row, path))}
            meanings = [meaning(cell) for cell in cells.values()]
            if any(other != meanings[0] for other in meanings):
                found = " but ".join(f"{name} is {shown(cell)}" for name, cell in cells.items())
                choices = " or ".join(f"{key}={name}" for name in cells)
                raise InputError(f"{origin} is ambiguous: {found}. Choose with {choices}.")


def _matches(name: str, keys: Iterable[str]) -> list[str]:
    wanted = column_name(name)
    return [key for key in keys if column_name(key) == wanted]
