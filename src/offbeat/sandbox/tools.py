"""This module makes the built-in tools. Their docstrings are what the model is told of them."""

import asyncio
import csv
import functools
import io
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from offbeat.config.rewards import SANDBOX_GIB
from offbeat.sandbox.client import Sandbox, default_workers
from offbeat.sandbox.database import Database

SECONDS = 5.0  # of the CPU's time for a call
SHOWN_ROWS = 50
SHOWN_CHARS = 20_000  # rollout.tool_tokens shortens a result further, but has to tokenise it first


def built_in(entry: str | Mapping[str, str]) -> Callable[..., Awaitable[str]]:
    """Makes the tool for `python` or `{sql: FILE}`. It is async, so that calls run side by side."""
    tool = _python() if isinstance(entry, str) else _sql(Database(entry["sql"], "tools"))
    pool = ThreadPoolExecutor(default_workers())

    @functools.wraps(tool)
    async def call(*args: str, **kwargs: str) -> str:
        return await asyncio.wrap_future(pool.submit(tool, *args, **kwargs))

    return call


def _python() -> Callable[[str], str]:
    sandbox = Sandbox("The python tool", SECONDS, SANDBOX_GIB)

    def python(code: str) -> str:
        """Runs a Python program and returns what it prints. Nothing is kept between calls.

        Args:
            code: The whole program.
        """
        ending = sandbox.run({"kind": "script", "code": code, "echo": True})
        stopped = ending.failure if ending.exit_code < 0 or not ending.stderr else None
        parts = (ending.stdout, ending.stderr, f"Error: {stopped}." if stopped else "")
        return "\n".join(_shortened(part.rstrip()) for part in parts if part.strip()) or "It printed nothing."

    return python


def _sql(database: Database) -> Callable[[str], str]:
    sandbox = Sandbox("The sql tool", SECONDS, SANDBOX_GIB)

    def sql(query: str) -> str:
        """Runs a SQLite query and returns its rows as CSV. The database has these tables: {schema}

        Args:
            query: One SELECT statement.
        """
        table, text = database.query(sandbox, query, SHOWN_ROWS + 1), io.StringIO()
        if table.error:
            return f"Error: {table.error}"
        rows = [["NULL" if cell is None else cell for cell in row] for row in table.rows[:SHOWN_ROWS]]
        csv.writer(text, lineterminator="\n").writerows([table.columns, *rows])
        note = "(no rows)" if not rows else "(more rows follow)" if table.rows[SHOWN_ROWS:] else ""
        return _shortened((text.getvalue() + note).rstrip("\n"))

    sql.__doc__ = str(sql.__doc__).replace("{schema}", " ".join(database.schema.split()))
    return sql


def _shortened(text: str) -> str:
    return (
        text if len(text) <= SHOWN_CHARS else f"{text[: SHOWN_CHARS // 2]}\n...\n{text[-SHOWN_CHARS // 2 :]}"
    )
