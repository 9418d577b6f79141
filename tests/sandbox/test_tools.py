import asyncio
import contextlib
import sqlite3

import pytest

from offbeat.envs.toolbox import load_tools
from offbeat.errors import InputError


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    file = tmp_path_factory.mktemp("tools") / "db.sqlite"
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.executescript("CREATE TABLE t (a, b); INSERT INTO t VALUES (1, 'x, y'), (2, NULL)")
    return {tool.name: tool for tool in load_tools(("python", {"sql": str(file)}))}


@pytest.mark.parametrize(
    ("name", "argument", "result"),
    [
        ("python", "print(6 * 7)", "42"),
        ("python", "x = 6\nx * 7", "42"),
        ("python", "y = 1", "It printed nothing."),
        ("python", "exit(2)", "Error: it exited with status 2."),
        (
            "python",
            "print(1)\nx",
            '1\nTraceback (most recent call last):\n  File "<code>", line 2, in <module>\n    x\n'
            "NameError: name 'x' is not defined",
        ),
        ("python", "print('x' * 99_999)", f"{'x' * 10_000}\n...\n{'x' * 10_000}"),
        ("sql", "SELECT * FROM t", 'a,b\n1,"x, y"\n2,NULL'),
        ("sql", "SELECT a FROM t WHERE 0", "a\n(no rows)"),
        (
            "sql",
            "WITH r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT n FROM r",
            "n\n" + "1\n" * 50 + "(more rows follow)",
        ),
        ("sql", "DROP TABLE t", "Error: a query may only read"),
    ],
    ids=lambda value: value[:20],
)
def test_a_tool_answers_in_text(tools, name, argument, result):
    assert asyncio.run(tools[name].function(argument)) == result


def test_the_model_is_told_the_tables(tools):
    assert tools["sql"].schema["description"].endswith("CREATE TABLE t (a, b);")
    assert list(tools["python"].schema["parameters"]["properties"]) == ["code"]


def test_a_missing_database_is_refused(tmp_path):
    with pytest.raises(InputError, match="tools: there is no file"):
        load_tools(({"sql": str(tmp_path / "none")},))
