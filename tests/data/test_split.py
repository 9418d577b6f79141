"""What is held out, and that nothing which is scored is trained on."""

import csv
import itertools
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import offbeat
from offbeat.commands.check import check
from offbeat.commands.export import model_card
from offbeat.config import Data, load_config
from offbeat.console.text import describe_eval
from offbeat.data import load_data, write_rows
from offbeat.errors import InputError
from offbeat.inputs.reading import data_hash, open_inputs, prompts_to_see
from offbeat.methods.order import Order
from offbeat.records import Problem, Prompt
from offbeat.report.report import write_report

SUMS = [{"id": n, "question": f"What is {n} + 1?", "answer": n + 1} for n in range(200)]
TICKETS = [{"id": n, "subject": f"Order {n}", "urgent": n % 2 == 0, "category": "bug"} for n in range(200)]
SECRETS = [{"id": n, "prompt": "Guess the number.", "secret": n / 2} for n in range(200)]


def ids(problems):
    return sorted(int(problem.columns["id"]) for problem in problems)


def held(rows, seed=0, for_program=False, **settings):
    return ids(load_data(Data(train=rows, holdout=0.2, **settings), seed, for_program).eval["holdout"])


@pytest.mark.parametrize(
    ("rows", "text"), [(SUMS, "{question}"), (TICKETS, "{subject}"), (SECRETS, "{secret}")]
)
def test_a_rows_side_follows_its_content_alone(tmp_path, rows, text):
    expected = held(rows, template=text)
    assert 25 < len(expected) < 55
    assert held(rows, seed=1, template=f"Now: {text}", system_prompt="Be brief.") == expected
    assert held(rows, for_program=True) == expected
    assert held(rows[:90], template=text) == [n for n in expected if n < 90]
    for_sft = [{"completion": f"It is {row['id']}."} | row for row in reversed(rows)]
    with (tmp_path / "sft.csv").open("w", newline="") as file:
        csv.writer(file).writerows([for_sft[0], *(row.values() for row in for_sft)])
    assert held(tmp_path / "sft.csv", template=text) == expected
    mixed = load_data(Data(mix={"a": rows[:70], "b": rows[70:]}, holdout=0.2, template=text), 0)
    assert ids(mixed.eval["holdout"]) == expected


def test_a_warm_start_on_conversations_holds_out_the_same_questions():
    def turns(row, reply):
        texts = {"system": "Be brief.", "user": row["question"], "assistant": reply}
        return {
            "id": row["id"],
            "messages": [{"role": role, "content": text} for role, text in texts.items()],
        }

    assert held([turns(row, reply) for row in SUMS for reply in "abc"])[::3] == held(SUMS)


@pytest.mark.parametrize("for_program", [False, True])
def test_an_eval_problem_is_left_out_in_whatever_form_it_comes(for_program):
    mix = {"a": {"source": SUMS, "template": "Add. {prompt}"}, "b": SUMS[:50]}
    scored = [{"problem": f" {row['question']}", "level": 1} for row in SUMS[40:60]]
    data = load_data(Data(mix=mix, eval=scored, holdout=0.2), 0, for_program)
    unseen = {*ids(data.eval["holdout"]), *range(40, 60)}
    assert set(ids(data.train)) == set(range(200)) - unseen
    assert len(data.train) + len(data.left_out) + len(data.eval["holdout"]) == 250


def test_rows_that_share_only_an_instruction_are_different_problems():
    game = load_data(Data(train=SECRETS[:150], eval=SECRETS[140:]), 0, for_program=True)
    assert ids(game.left_out) == list(range(140, 150))
    rows = [{"id": n, "question": "Which is odd?", "choices": [2, n], "answer": "B"} for n in range(9)]
    assert ids(load_data(Data(train=rows[:6], eval=rows[5:]), 0).left_out) == [5]


def test_a_generator_makes_up_for_the_problems_that_it_is_scored_on():
    def counting():
        return ({"id": n, "prompt": f"Number {n}"} for n in itertools.count())

    def drawing():
        return ({"id": n, "prompt": f"Number {n}"} for n in iter(lambda: random.randrange(150), None))

    for source in (counting, drawing):
        short, long = (load_data(Data(train=source, eval=source), 0, needed=count) for count in (10, 400))
        assert len(long.train) >= 400 and not set(ids(long.train)) & set(ids(long.eval["eval"]))
        assert long.train[:10] == short.train[:10] and long.fingerprint == short.fingerprint


def test_a_generator_may_reuse_its_row():
    def rows():
        row = {"prompt": [{"role": "user"}], "numbers": np.zeros(1)}
        for n in itertools.count():
            row["prompt"][0]["content"], row["numbers"][0] = str(n), n
            yield row

    for source in (rows, rows(), itertools.islice(rows(), 9)):
        train = load_data(Data(train=source), 0, needed=9).train
        assert [(one.prompt[0]["content"], one.columns["numbers"]) for one in train] == [
            (str(n), [n]) for n in range(9)
        ]


def test_only_the_training_file_itself_is_taken_as_meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in {"set/train": SUMS, "set/test": SUMS[:5], "copy": SUMS}.items():
        write_rows(rows, Path(f"{name}.jsonl"))
    for train, scored, left_out in [
        ("set/train.jsonl", str(tmp_path / "set/train.jsonl"), 0),
        ("set", "set/train.jsonl", 0),
        ("set", "set", 5),
        (SUMS, SUMS, 0),
        (SUMS, SUMS[:7], 7),
        ("arithmetic", {"path": "arithmetic", "split": "train"}, 0),
    ]:
        data = load_data(Data(train=train, eval={"mine": scored}), 0)
        assert (len(data.left_out), data.on_training_data) == (left_out, [] if left_out else ["mine"])
    with pytest.raises(InputError, match=r"Every problem of data\.train is also in an eval set"):
        check(load_config({"data": {"train": "set", "eval": "copy.jsonl"}}))


def test_recorded_rollouts_of_an_eval_problem_are_left_out(tiny_model, tmp_path, caplog):
    rows = [
        {"prompt": row["question"], "completion": str(n), "reward": n} for row in SUMS[:3] for n in (0, 1)
    ]
    write_rows(rows, tmp_path / "rollouts.jsonl")
    data = {"rollouts": str(tmp_path / "rollouts.jsonl"), "eval": SUMS[2:4]}
    with open_inputs(load_config({"model": tiny_model, "data": data})) as inputs:
        assert [group.problem.prompt for group in inputs.recorded] == ["What is 0 + 1?", "What is 1 + 1?"]
    assert "Left out 1 training problems" in caplog.text


def test_scores_on_training_data_are_marked_wherever_they_are_shown(settings, tmp_path):
    run = offbeat.train(
        settings, data={"train": SUMS[:4], "eval": {"same": SUMS[:4], "new": SUMS[4:6]}}, steps=1
    )
    run = offbeat.resume(run.path, steps=2)  # from the run's copies of the rows
    named = offbeat.evaluate(run, data={"eval": {"same": run.config.data.train}})
    for metrics in (run.evals[-1], offbeat.evaluate(run), named):
        assert all(("on training data" in line) == line.startswith("same") for line in describe_eval(metrics))
    page, *_, curves, scores = write_report([run.path], tmp_path / "report.html")
    for text in (page.read_text(), curves.read_text(), scores.read_text(), model_card(run, 2)):
        marked = [line for line in text.splitlines() if "on training data" in line]
        assert marked and not any("new/accuracy" in line or "new accuracy on" in line for line in marked)


def test_a_stored_run_keeps_its_split(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "stored/v1")
    config, record = offbeat.Run("run").config, json.loads(Path("run/run.json").read_text())
    assert data_hash(config) == record["data_hash"] != data_hash(load_config(config, {"data.version": 2}))


@pytest.mark.parametrize("weights", [(1, 1), (10, 1), (0.3, 0.1), (50, 1)])
def test_an_epoch_of_a_mix_sees_every_row_and_then_ends(weights):
    sizes = {"big": 100, "small": 10}
    mix = {
        name: {"source": "arithmetic", "weight": weight} for name, weight in zip(sizes, weights, strict=True)
    }
    config = load_config({"data": {"mix": mix}, "rollout": {"prompts": 1}})
    order = Order(config, [Prompt(Problem("", source=name), []) for name in Counter(sizes).elements()])
    seen = [order.of_step(step)[0] for step in range(prompts_to_see(config, sizes, 1))]
    assert len(set(seen)) == 110 > len(set(seen[:-2]))
