import json
from pathlib import Path

import pytest
from agents_support import add, save_caller
from runs_support import train

from offbeat.cli.parsing import run_command
from offbeat.data import write_rows
from offbeat.errors import InputError, RunError

REWARDS = """
def size(completions, level, book, **_):
    return [n + len(text) for n, text in zip(level, book)]

def length(solution_str, **_):
    return len(solution_str)
"""


@pytest.fixture
def grade(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(REWARDS)

    def run(*words):
        run_command(["grade", *map(str, words)])
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return run


@pytest.mark.usefixtures("fakes")
def test_a_runs_rollouts_are_scored_again_with_their_whole_rows(settings, grade, caplog):
    rows = [{"question": f"what is {n}?", "level": n, "book": "x" * 20_000 * (n % 2)} for n in range(6)]
    write_rows(rows, Path(settings["data"]["train"]))
    run = train(settings, steps=2, **{"data.eval.same": settings["data"]["train"]})
    lines, whole = list(run.rollouts()), [row["level"] + len(row["book"]) for row in rows]
    assert run.answers("same")[0]["row"] == rows[0] and "left out" in run.answers("same")[1]["row"]["book"]
    assert grade(run.path) == [
        {"step": x["step"], "group": x["group"], "reward": x["reward"], "old_reward": x["reward"]}
        for x in lines
    ]
    again = grade(run.path, "--reward", "mine.py:size")
    assert [x["reward"] for x in again] == [whole[x["row"]["level"]] for x in lines]
    assert grade(run.path, "--reward", "mine.py:size", "--step", 1) == again[12:]
    assert [x["reward"] for x in grade(run.path, "--reward", "mine.py:size", "--eval", "same")] == whole
    # A file has no data to look in, so the reward fails on those rows and is never shown a note as their cell.
    alone = grade(run.path / "answers/same/000000.jsonl", "--reward", "mine.py:size")
    assert [x["reward"] for x in alone] == [0, None, 2, None, 4, None] and "column book" in caplog.text

    offline = train(settings, steps=1, output="offline", data={"train": None, "rollouts": str(run.path)})
    assert [x["row"] for x in offline.rollouts()] == [x["row"] for x in lines[:12]]


@pytest.mark.usefixtures("fakes")
def test_an_episodes_tokens_reach_the_reward_as_they_did_in_training(settings, grade, tmp_path):
    save_caller(tmp_path / "caller")
    more = {"model": str(tmp_path / "caller"), "tools": [add], "reward": "mine.py:length"}
    run = train(settings | more, steps=1, rollout={"max_tokens": 100})
    assert any(line["tool_calls"] for line in run.rollouts())
    assert [x["reward"] for x in grade(run.path)] == [x["reward"] for x in run.rollouts()]


def test_each_accepted_answer_is_still_right(grade):
    line = {
        "greedy": True,
        "prompt": "Where?",
        "answer": "Rome, Roma",
        "reward": 0,
        "row": {"a": ["Rome", "Roma"]},
    }
    write_rows([line | {"completion": text} for text in ("Roma", "Rome, Roma")], Path("a.jsonl"))
    assert [x["reward"] for x in grade("a.jsonl", "--reward", "exact")] == [1, 0]


def test_a_table_needs_a_gold_only_if_the_reward_does(grade):
    write_rows([{"completion": "hi", "level": 1, "book": "ab"}], Path("a.jsonl"))
    assert grade("a.jsonl", "--reward", "mine.py:size") == [{"reward": 3}]
    with pytest.raises(InputError, match="has no gold"):
        grade("a.jsonl", "--reward", "exact")
    write_rows([{"response": "hi"}], Path("b.jsonl"))
    with pytest.raises(RunError, match="failed on every response"):
        grade("b.jsonl", "--reward", "mine.py:size")
