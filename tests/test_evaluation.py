import json
import math

import pytest
import scipy.stats

import offbeat
from offbeat.errors import InputError
from offbeat.evaluation import interval, pass_at_k


def test_pass_at_k():
    assert [pass_at_k(5, 2, k) for k in (1, 2, 5)] == pytest.approx([0.4, 0.7, 1])


@pytest.mark.parametrize("right", [0, 1, 5, 10])
def test_the_interval_is_wilsons(right):
    expected = scipy.stats.binomtest(right, 10).proportion_ci(method="wilson")
    assert interval([1.0] * right + [0.0] * (10 - right)) == pytest.approx(tuple(expected), abs=1e-6)


def test_more_samples_of_a_problem_narrow_it_only_where_they_differ():
    assert interval([1.0, 0.0] * 5, samples=8) == interval([1.0, 0.0] * 5)
    assert interval([0.375, 0.625] * 5, samples=8) == pytest.approx(interval([1.0, 0.0] * 40))


def test_several_sets_at_once_with_their_answers(settings, tmp_path):
    sets = {"a": settings["data"]["train"], "b": [{"prompt": "one", "answer": "1"}]}
    shared = {"data": {"eval": sets}, "rollout": {"max_tokens": 4}, "reward": settings["reward"]}
    metrics = offbeat.evaluate(
        settings["model"], **shared, eval={"samples": 5, "limit": 6}, output=tmp_path / "e"
    )
    rows = [json.loads(line) for line in (tmp_path / "e" / "a.jsonl").read_text().splitlines()]
    right = [
        sum(row["correct"] for row in rows if row["problem"] == i and not row["greedy"]) for i in range(6)
    ]
    assert (len(rows), metrics["eval/a/problems"], metrics["eval/b/problems"]) == (36, 6, 1)
    assert metrics["eval/a/accuracy"] == pytest.approx(
        sum(row["correct"] for row in rows if row["greedy"]) / 6
    )
    assert metrics["eval/a/avg@5"] == pytest.approx(sum(right) / 30)
    assert metrics["eval/a/pass@2"] == pytest.approx(sum(pass_at_k(5, count, 2) for count in right) / 6)
    assert metrics["eval/a/avg@5_low"] < metrics["eval/a/avg@5"] < metrics["eval/a/avg@5_high"]
    single = offbeat.evaluate(settings["model"], **shared, output=tmp_path / "f")
    assert all(math.isfinite(value) for value in single.values())


def test_rows_with_no_gold_just_get_predictions(tiny_model, tmp_path):
    rows = [{"prompt": "one"}, {"prompt": "two"}]
    metrics = offbeat.evaluate(
        tiny_model, data={"eval": rows}, rollout={"max_tokens": 4}, output=tmp_path / "e"
    )
    saved = [json.loads(line) for line in (tmp_path / "e" / "eval.jsonl").read_text().splitlines()]
    assert "eval/eval/accuracy" not in metrics
    assert [(row["prompt"], row["reward"], bool(row["completion"])) for row in saved] == [
        ("one", None, True),
        ("two", None, True),
    ]


def test_nothing_to_evaluate(tiny_model):
    with pytest.raises(InputError, match=r"data\.eval"):
        offbeat.evaluate(tiny_model)
