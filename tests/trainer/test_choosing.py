"""The best weights, patience, `--step` and callbacks."""

import json

import pytest
import torch
from runs_support import assert_same_run, train
from safetensors.torch import load_file

import offbeat
from offbeat.cli.parsing import run_command
from offbeat.config import load_config
from offbeat.errors import InputError, RunError

KEY = "eval/holdout/reward"
SCORES = [1, 3, 5, 5, 2, 4, 9, 0]  # of each version


def peaks(completions, trainer_state, **columns):
    if len(completions) == 2:  # the eval set
        return [SCORES[trainer_state.global_step]] * 2
    return [float(text < "h") for text in completions]


@pytest.fixture
def watched(settings, monkeypatch):
    monkeypatch.setattr("offbeat.api.write_run_report", lambda run: None)
    settings["data"]["holdout"] = 0.2
    return settings | {
        "reward": peaks,
        "steps": 7,
        "eval": {"every": 1},
        "checkpoint": {"best": KEY, "every": 2, "keep": 9},
    }


def best(run):
    return json.loads((run.path / "best/best.json").read_text())["version"]


def test_patience_finishes_a_run_whose_best_is_kept_and_can_be_chosen(watched, tmp_path):
    run = offbeat.train(watched, **{"eval.patience": 3})
    assert (run.status, len(run.metrics), best(run)) == ("finished", 5, 2)
    checkpoint = load_file(run.path / "checkpoints/step-000002/weights.safetensors")
    torch.testing.assert_close(load_file(run.path / "best/model.safetensors"), checkpoint, atol=0, rtol=0)
    for step, folder in [("best", "step-000002"), ("4", "step-000004")]:
        run_command(["export", str(run.path), str(tmp_path / step), "--step", step])
        expected = load_file(run.path / "checkpoints" / folder / "weights.safetensors")
        torch.testing.assert_close(load_file(tmp_path / step / "model.safetensors"), expected, atol=0, rtol=0)
    for step in (0, 4):
        offbeat.evaluate(run, step=step, output=tmp_path / f"eval{step}")
        answers = tmp_path / f"eval{step}/holdout.jsonl", run.path / f"answers/holdout/00000{step}.jsonl"
        found, expected = (
            [json.loads(line)["completion"] for line in file.read_text().splitlines()] for file in answers
        )
        assert found == expected
    with pytest.raises(InputError, match=r"no weights for the step 3. Choose from 0, 2, 4, 5, best"):
        offbeat.evaluate(run, step=3)

    assert len(offbeat.resume(run).metrics) == 5
    run = offbeat.resume(run, eval={"patience": None})
    assert best(run) == 6
    assert_same_run(run, train(watched, output=str(tmp_path / "plain"), **{"checkpoint.best": None}))


def falls(completions, trainer_state, **columns):
    return [[0.02, 0.04, 0.03, 0.01, 0.05][trainer_state.global_step]] * len(completions)


@pytest.mark.usefixtures("fakes")
def test_a_resume_under_another_key_replaces_the_best_only_with_better(watched):
    watched |= {"reward": [peaks, falls], "steps": 3, "checkpoint": {}}
    run = offbeat.train(watched)
    assert best(run) == 2
    key = "eval/holdout/reward/falls"

    class AfterTheResume:
        def on_step(self, metrics):
            kept.append(json.loads((run.path / "best/best.json").read_text()))

    kept = []
    run = offbeat.resume(run, steps=4, checkpoint={"best": key}, callbacks=AfterTheResume())
    assert (kept[0]["version"], kept[0]["key"], kept[0]["value"], best(run)) == (2, key, 0.03, 4)


class Recorder:
    def __init__(self, last_step):
        self.last_step, self.heard = last_step, []

    def on_step(self, metrics):
        self.heard.append(step := metrics.pop("step"))
        return step == self.last_step

    def on_checkpoint(self, path):
        self.heard.append(path.name)
        return "a true value that is not True"


@pytest.mark.usefixtures("fakes")
def test_a_callback_finishes_the_run_saved_and_hears_of_its_extension(watched, tmp_path):
    watched |= {"schedule": {"sync_interval": 4}, "eval": {"every": 0}}
    run = offbeat.train(watched, callbacks=[recorder := Recorder(2)])
    assert (run.status, recorder.heard) == ("finished", [0, 1, "step-000002", 2, "step-000003"])
    assert [row["version"] for row in run.evals] == [0, 3] and (run.path / "model").is_dir()
    run = offbeat.resume(run, steps=7)
    assert recorder.heard[5:7] == [3, "step-000004"] and best(run) == 3  # the last is worse
    assert_same_run(run, train(watched, output=str(tmp_path / "whole")), evals=False)


@pytest.mark.usefixtures("fakes")
def test_a_callback_that_raises_loses_nothing(watched):
    class Broken:
        def on_step(self, metrics):
            return metrics["no such key"]

    with pytest.raises(RunError, match=r"Broken\.on_step raised KeyError"):
        offbeat.train(watched, callbacks=Broken())
    assert (offbeat.Run(watched["output"]).path / "checkpoints/step-000001").is_dir()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"checkpoint.best": "eval/holdout/acuracy"}, "Did you mean eval/holdout/accuracy"),
        ({"data.holdout": 0}, "needs an eval set"),
        ({"checkpoint.best": None, "eval.patience": 2}, "needs a key to watch"),
        ({"callbacks": [print]}, "must be an object with on_step"),
    ],
)
def test_mistakes_are_refused_before_the_run_exists(watched, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        offbeat.train(watched, **changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("key", "ours"),
    [("num_generations", "rollout.group_size"), ("learning_rate", "optim.lr"), ("lora.r", "lora.rank")],
)
def test_another_trainers_name_gets_ours(key, ours):
    with pytest.raises(InputError, match=f"Unknown key {key}. In offbeat that is {ours}"):
        load_config({key: 1})
