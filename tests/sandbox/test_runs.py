"""The `code` and `sql` rewards in whole jobs."""

import contextlib
import sqlite3

import psutil
import pytest
import tiny
from runs_support import train

import offbeat
from offbeat.commands.check import check
from offbeat.commands.doctor import sandbox as doctor
from offbeat.config import load_config
from offbeat.errors import InputError
from offbeat.inputs import reading
from offbeat.sandbox import client

QUERIES = [{"question": f"Which is {n}?", "sql": f"SELECT a FROM t WHERE a = {n}"} for n in (1, 2, 3)]
TASKS = [{"text": f"Add {n}.", "code": "f = abs", "test_list": [f"assert f(0) == {n}"] * 2} for n in (0, 1)]


@pytest.fixture
def sql(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(sqlite3.connect("db.sqlite")) as connection:
        connection.executescript("CREATE TABLE t (a); INSERT INTO t VALUES (1), (2)")
    return {"fn": "sql", "database": "db.sqlite"}


def servers():
    return {one.pid for one in psutil.Process().children() if "-BPS" in one.cmdline()}


def test_check_warns_of_golds_that_fail_or_give_nothing(sql):
    mix = {
        "sql": {"source": [*QUERIES, {"question": "Q", "sql": "SELECT b FROM t"}], "reward": sql},
        "code": {"source": TASKS, "reward": "code"},
    }
    warnings = "\n".join(check(load_config({"data.mix": mix}))["warnings"])
    assert "row 3): the gold returns no rows" in warnings
    assert "row 4): the gold fails: no such column: b" in warnings
    assert "row 2): its own solution fails: it returned 0" in warnings


def test_a_run_keeps_each_reason_and_leaves_no_server(sql, tmp_path):
    before, model = servers(), tiny.save(tmp_path / "model", max_position_embeddings=4096)
    mix = {"sql": {"source": QUERIES, "reward": sql}, "code": {"source": TASKS, "reward": "code"}}
    rollout = {"prompts": 4, "group_size": 2, "max_tokens": 4}
    run = train(
        {
            "model": model,
            "data.mix": mix,
            "tools": "python",
            "rollout": rollout,
            "steps": 1,
            "speed.path": "plain",
        }
    )
    assert {key for row in run.rollouts() for key in row["extra"]} == {"sql_reason", "code_reason"}
    assert run.config.data.mix["sql"].reward[0].database == str(tmp_path / "db.sqlite")
    assert servers() <= before


def test_generate_shows_the_schema_as_training_did(sql, tiny_model, monkeypatch):
    def stop(problems, *_):
        raise LookupError(problems[0].prompt)

    monkeypatch.setattr(reading, "encode_prompts", stop)
    with pytest.raises(LookupError, match="CREATE TABLE t"):
        offbeat.generate(tiny_model, ["Which?"], reward=sql)


@pytest.mark.parametrize("needs", [{"reward": "code"}, {"tools": "python"}])
def test_with_no_sandbox_a_run_is_refused_before_its_model_is_looked_for(needs, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_SERVER", "raise OSError('no Landlock')")
    with pytest.raises(InputError, match="needs the sandbox"):
        train({"model": str(tmp_path / "absent"), "data.train": TASKS, "output": tmp_path / "run"} | needs)
    assert not (tmp_path / "run").exists()
    assert doctor.confines()[1].startswith("skipped")


def test_doctor_finds_a_sandbox_that_confines_nothing(monkeypatch):
    assert doctor.confines() == (
        True,
        "code in it cannot read your files, open a connection or start a process",
    )
    unconfined = (
        "from offbeat.sandbox import server\nserver.Confinement.enter = lambda *_: None\nsys.path.pop()"
    )
    monkeypatch.setattr(client, "_SERVER", client._SERVER.replace("sys.path.pop()", unconfined))
    assert doctor.confines() == (False, "code in it was not refused when it tried to read a file")
