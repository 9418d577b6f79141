"""This module checks a user's SQLite file, describes it to a model, and queries it in the sandbox."""

import json
import sqlite3
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offbeat.errors import InputError
from offbeat.sandbox.client import Sandbox
from offbeat.sandbox.queries import connect

_TABLES = (
    "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite!_%' ESCAPE '!'"
)


@dataclass(frozen=True)
class Table:
    """A table is what a query returned, or why it returned nothing."""

    columns: list[str] = field(default_factory=list)
    rows: list[list[Any]] = field(default_factory=list)
    error: str | None = None


class Database:
    """A database is a SQLite file that has been found readable. `schema` has a CREATE TABLE line for each table."""

    def __init__(self, file: str | Path, named_by: str) -> None:
        self.path = Path(file).expanduser().resolve()
        if not self.path.is_file():
            raise InputError(f"{named_by}: there is no file {file}. Paths start from the current folder.")
        if (log := Path(f"{self.path}-wal")).exists() and log.stat().st_size:
            raise InputError(
                f"{named_by}: some changes to {file} are still in {log.name}. Close the program that has it "
                "open, or run PRAGMA wal_checkpoint(TRUNCATE) on it."
            )
        try:
            with connect(self.path) as connection:
                tables = [name for (name,) in connection.execute(_TABLES)]
                self.schema = "\n".join(filter(None, (_describe(connection, name) for name in tables)))
        except sqlite3.Error as error:
            raise InputError(
                f"{named_by}: SQLite cannot read {file}: {error}. If it holds SQL as text, make a database of "
                f"it with: sqlite3 my.sqlite < {file}"
            ) from None
        if not self.schema:
            raise InputError(f"{named_by}: {file} has no tables. Name another SQLite file.")

    def query(self, sandbox: Sandbox, query: str, max_rows: int, seconds: float | None = None) -> Table:
        job = {"kind": "query", "database": str(self.path), "query": query, "max_rows": max_rows}
        with sandbox.start(job, readable=[self.path], seconds=seconds) as process:
            ending = process.wait()
        return Table(error=ending.failure) if ending.failure else Table(**json.loads(ending.result))


def _describe(connection: sqlite3.Connection, table: str) -> str | None:
    """Writes a table's columns and keys in few tokens: `CREATE TABLE city (name text, state REFERENCES state);`."""
    try:
        columns = connection.execute("SELECT name, type FROM pragma_table_xinfo(?)", [table]).fetchall()
    except sqlite3.OperationalError:  # a view of a table that is gone, or a table that needs an extension
        return None
    keys = connection.execute('SELECT "from", "table", "to" FROM pragma_foreign_key_list(?)', [table])

    def written(name: str) -> str:
        try:  # SQLite knows best which words it reserves
            connection.execute(f"SELECT 0 AS {name}" if name.isidentifier() else "?")
        except sqlite3.OperationalError:
            return '"{}"'.format(name.replace('"', '""'))
        return name

    links = {
        own: f" REFERENCES {written(other)}{f'({written(to)})' if to else ''}" for own, other, to in keys
    }
    parts = (f"{written(name)} {kind.lower()}".rstrip() + links.get(name, "") for name, kind in columns)
    return f"CREATE TABLE {written(table)} ({', '.join(parts)});"
