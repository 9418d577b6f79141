"""This module runs one query on a SQLite file, and lets it do nothing but read."""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_SCHEMA_PRAGMAS = (
    "table_info",
    "table_xinfo",
    "table_list",
    "foreign_key_list",
    "index_list",
    "data_version",
)


def connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    """Opens a database as immutable, so that SQLite takes no lock and leaves no file beside it."""
    connection = sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True, isolation_level=None)
    connection.text_factory = lambda text: text.decode(errors="replace")
    return contextlib.closing(connection)


def run_query(database: str, query: str, max_rows: int) -> dict[str, Any]:
    """Returns the names of the columns and the first rows, or SQLite's error."""
    with connect(Path(database)) as connection:
        connection.execute("PRAGMA temp_store = memory")  # a large sort then counts against the limit
        connection.set_authorizer(_authorise)
        try:
            cursor = connection.execute(query)
            rows = cursor.fetchmany(max_rows)
        except (sqlite3.Error, ValueError) as error:
            denied = "authoriz" in str(error) or "readonly" in str(error)
            return {"error": "a query may only read" if denied else str(error)}
        if cursor.description is None:
            return {"error": "there is no query"}
        return {
            "columns": [column[0] for column in cursor.description],
            "rows": [
                [f"x'{cell.hex()}'" if isinstance(cell, bytes) else cell for cell in row] for row in rows
            ],
        }


def _authorise(action: int, name: str | None, *_: str | None) -> int:
    reads_schema = action == sqlite3.SQLITE_PRAGMA and str(name).lower() in _SCHEMA_PRAGMAS
    # SQLite asks this when it opens a virtual table, such as json_each. The file is read-only all the same.
    opens_table = action == sqlite3.SQLITE_UPDATE and name == "sqlite_master"
    return sqlite3.SQLITE_OK if action in _READING or reads_schema or opens_table else sqlite3.SQLITE_DENY
