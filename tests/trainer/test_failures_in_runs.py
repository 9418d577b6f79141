"""Whole runs allow for failures: in their rewards, in `best/` and in their patience."""

import json
import zlib

import openai
import pytest
from runs_support import train

from offbeat.config import load_config
from offbeat.errors import RunError
from offbeat.runs.health import review
from offbeat.trainer import launch

pytestmark = pytest.mark.usefixtures("fakes")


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


class Strict:
    """Most moves are illegal and raise. A legal one ends the game."""

    down = False

    def reset(self, seed=None):
        return "move", {}

    def step(self, action):
        if self.down or zlib.crc32(action.encode()) % 4:
            raise ValueError("illegal move")
        return "", 1.0, True, False, {}


def test_illegal_moves_count_as_the_worst_and_a_step_of_nothing_else_stops_no_run(settings):
    run = train(settings, gym=Strict, reward=None, steps=12, rollout={"prompts": 2, "group_size": 3})
    assert [row["reward"] for row in run.metrics] == pytest.approx(
        [1 - row["stop/error"] for row in run.metrics]
    )
    assert any(row["stop/error"] == 1 for row in run.metrics) and run.status == "finished"
    warnings = {one.kind: one.message for one in review(run.metrics, run.evals, load_config(run.config))}
    assert "failures" in warnings and "already solves" not in str(warnings)


def test_a_game_that_has_really_broken_stops_the_run(settings, monkeypatch):
    def reward(completions):
        monkeypatch.setattr(Strict, "down", True)
        return [0] * len(completions)

    with pytest.raises(RunError, match=r"gym broke in every episode.*illegal move"):
        train(settings, gym=Strict, reward=reward, steps=50)
    assert Strict.down


def test_an_agent_that_lets_its_limit_through_is_wrong_in_training_and_in_evaluations(settings):
    client = openai.OpenAI(api_key="none", base_url="http://127.0.0.1")

    def agent(row, base_url, api_key):
        chat = client.with_options(base_url=base_url, api_key=api_key).chat
        for _ in range(row["turns"]):
            chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}])
        return 1

    def rows(word):
        return [{"prompt": f"{word} {n}", "turns": 2 if n else 1} for n in range(5)]

    changes = {"data": {"train": rows("a"), "eval": {"s": rows("b")}}, "reward": None, "steps": 1}
    run = train(settings | changes, agent=agent, rollout={"prompts": 5, "group_size": 2, "max_turns": 1})
    found = [run.evals[0][f"eval/s/{key}"] for key in ("accuracy", "reward", "problems", "errors")]
    assert (found, run.metrics[0]["reward"]) == ([0.2, 0.2, 5, 4], 0.2)
