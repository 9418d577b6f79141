"""Whole runs allow for failures: in their rewards, in `best/` and in their patience."""

import json

import pytest
from runs_support import train

from offbeat.trainer import launch


@pytest.mark.parametrize("key", ["auto", "eval/s/reward"])
def test_an_evaluation_that_crashes_is_never_the_best_and_costs_no_patience(settings, key):
    def rising(completions, held_out, trainer_state):
        step = trainer_state.global_step
        if step in (0, 2) and any(held_out):
            raise OSError("the grader is down")
        return [step - 10] * len(completions)

    data = {
        "train": [{"prompt": "one", "held_out": False}],
        "eval": {"s": [{"prompt": "two", "held_out": True}]},
    }
    changes = {"eval": {"every": 1, "patience": 1}, "checkpoint": {"best": key}}
    run = train(settings | {"data": data, "reward": rising} | changes)
    assert [row["eval/s/reward"] for row in run.evals] == [None, -9, None, -7]
    assert run.evals[2]["eval/s/floor/reward"] == -9
    assert json.loads((run.path / "best/best.json").read_text())["version"] == 3


def test_on_error_sets_the_reward_and_a_resume_may_change_it(settings):
    def every_other(completions):
        return [float("nan") if index % 2 else 1 for index in range(len(completions))]

    run = train(settings, reward=every_other, on_error=-3, steps=1)
    again = {"steps": 2, "on_error": "skip", "reward": every_other}
    assert [row["reward"] for row in launch.resume(run.path, again).metrics] == [-1, 1]
