import json
import shutil
from pathlib import Path

import pytest
from seeing_support import evaluated

from offbeat.cli.parsing import run_command
from offbeat.errors import InputError
from offbeat.report.failures import breakdown, kind_of, reasons
from offbeat.runs import Run


@pytest.fixture
def show(capsys):
    def run(*words):
        run_command(["show", *map(str, words)])
        text = capsys.readouterr().out
        return list(map(json.loads, text.splitlines())) if "--json" in words else text

    return run


def test_a_run_gives_its_newest_its_best_or_any_evaluation(make_run):
    run = Run(evaluated(make_run))
    firsts = [run.answers("test", step)[0]["completion"] for step in (None, "best", 0)]
    assert firsts == ["said 0 at 3", "said 0 at 2", "said 0 at 0"]
    with pytest.raises(InputError, match="Did you mean test"):
        run.answers("tset")
    with pytest.raises(InputError, match="Choose from 0, 2, 3"):
        run.answers("test", 1)


def test_json_is_the_stored_lines_that_match(make_run, show):
    run = Run(folder := evaluated(make_run, "Größe"))

    def said(*words):
        return [line["completion"] for line in show(folder, "--json", *words)]

    assert show(folder, "--json") == list(run.rollouts())
    assert show(folder, "--eval", "test", "--json") == run.answers("test")
    assert said("--wrong") == said("--step", "last") == said("--step", 2) == ["trained at 2"]
    assert said("--eval", "test", "--step", "best", "--wrong") == ["said 0 at 2", "said 3 at 2"]
    for text, count in {
        "HARD": 2,
        "gives 5": 1,
        "select 1": 1,
        "größe": 4,
        "the tables": 0,
        "role": 0,
    }.items():
        assert len(said("--eval", "test", "--search", text)) == count
    assert show(folder / "answers/test/000003.jsonl", "--json") == run.answers("test")


def test_the_terminal_gets_the_gold_the_reasons_and_no_escape_code(make_run, show):
    text = show(evaluated(make_run, "\x1b[2J"), "--eval", "test", "--step", "best", "--wrong")
    assert "\x1b" not in text and "\\x1b[2J" in text and "said 1" not in text
    flat = " ".join(text.split())
    assert "gold SELECT 0 ── wrong, reward 0, became wrong since step 0 model said 0 at 2" in flat
    assert flat.endswith(
        "2 of 4 right (50%). Since step 0, 2 became right and 1 wrong. Why answers were wrong: 2 it gives … rows "
        "1 it reached rollout.max_tokens By level: easy 1 of 2 right (50%) hard 1 of 2 right (50%)"
    )


@pytest.mark.parametrize("name", ["v1/run", "v2/episodes/game"])
def test_a_run_from_before_rows_is_shown(name, tmp_path, show):
    run = Run(shutil.copytree(Path(__file__).parents[1] / "stored" / name, tmp_path / "run"))
    assert show(run.path).count("\n── ") == len(list(run.rollouts())) > 0


def test_what_cannot_be_shown_is_named(make_run, tmp_path, show):
    (tmp_path / "data.jsonl").write_text('{"question": "?"}\n')
    cases = {
        "no rollouts yet": [make_run("b")],
        "not a run": [tmp_path],
        "line 1 is not an answer": [tmp_path / "data.jsonl"],
    }
    for message, words in (cases | {"Choose from 0, 2": [evaluated(make_run), "--step", "x"]}).items():
        with pytest.raises(InputError, match=message):
            show(*words)


@pytest.mark.parametrize(
    ("reason", "kind"),
    [
        ("it gives 0 rows, and the gold gives 1,200", "it gives 0 rows, and the gold gives …"),
        ("it lacks the gold's row ('ohio', 0.5)", "it lacks the gold's row …"),
        ("no such column: T1.area", "no such column: …"),
        ("it returned None, in: assert f(1) == 2", "it returned …, in: …"),
        ("f: it raised KeyError: 'a'\nmore", "f: it raised KeyError: …"),
    ],
)
def test_reasons_that_differ_only_in_particulars_are_one(reason, kind):
    assert kind_of(reason) == kind


def test_only_words_count_as_reasons_and_only_classes_as_columns():
    extra = {"judge_reply": "Poor.", "guess": "41", "length": 3, "format": "no box"}
    assert reasons({"reward": 0, "extra": extra}) == ["format: no box"]
    rows = [{"id": n, "same": 1, "tests": [n % 2], "size": (10, 2, None)[n % 3]} for n in range(6)]
    table = breakdown({0: [{"reward": 0.5, "row": row} for row in rows * 2]})
    assert {name: list(values) for name, values in table.columns.items()} == {"size": ["2", "10", "none"]}
    assert table.is_graded and breakdown({0: [{"reward": None}]}) is None
