"""What users wrote or stored with an earlier release. Add to these, and never change or regenerate them."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
from runs_support import assert_same_run, train, weights

import offbeat
from offbeat.cli.parsing import run_command
from offbeat.config import load_config, read_config
from offbeat.errors import InputError
from offbeat.sweeps.grid import load_sweep

PRESETS = """reinforce grpo rec-oneside-is rec-oneside-nois rec-twoside-is rec-twoside-nois rec-ring-is rec-ring-nois
    red-weight red-drop opmd asymre rloo reinforce++ dr-grpo dapo gspo cispo mel"""
RECIPES = "quickstart rec-gsm8k rec-math rec-tools mel-4b mel-8b mel-14b lookup guess"
FLAGS = {
    "doctor": "--json",
    **dict.fromkeys(["demo", "train", "resume", "sweep", "export"], ""),
    **dict.fromkeys(["check"], "--json"),
    "eval": "--json --step",
    "serve": "--port --step",
    "grade": "--reward",
    "sample": "-o --output",
    "report": "-o --output --rows --columns --colours --colors --log --smooth --target",
}


@pytest.fixture
def v1(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "stored" / "v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_a_run_of_format_version_1_resumes_and_reports(v1):
    run = offbeat.Run("run")
    before = run.metrics
    queued = json.loads((run.path / "checkpoints/step-000002/queue/000002.jsonl").read_text())
    first_weights = {name: tensor.clone() for name, tensor in weights(run).items()}
    offbeat.resume(run)
    assert run.status == "finished" and run.metrics[:2] == before and len(run.metrics) == 4
    assert next(run.rollouts(2))["token_ids"] == queued["groups"][0]["completions"][0]["sample"]["token_ids"]
    assert all(
        torch.allclose(tensor, first_weights[name], atol=0.01) for name, tensor in weights(run).items()
    )
    assert next(run.rollouts(0))["prompt"] in (run.path / "report.html").read_text()


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_sharded_checkpoint_resumes_as_its_unsharded_twin_does(v1, version):
    shutil.copytree("run", "sharded", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.copytree(Path(__file__).parent / "stored" / version, "sharded", dirs_exist_ok=True)
    run = offbeat.resume("sharded")
    assert (run.status, len(run.metrics)) == ("finished", 4)
    assert run.metrics[:2] == offbeat.Run("run").metrics  # it did not start again
    assert_same_run(run, offbeat.resume("run"))


def test_a_checkpoint_of_a_later_version_is_refused_and_left_in_place(v1):
    manifest = Path("run/checkpoints/step-000002/checkpoint.json")
    manifest.write_text('{"format_version": 4}')
    with pytest.raises(InputError, match="step-000002 has format_version 4, which needs a newer offbeat"):
        offbeat.resume("run")
    assert manifest.is_file() and len(offbeat.Run("run").metrics) == 2


def test_rollouts_of_format_version_1_are_trained_on(v1):
    def drawn(run):
        return sorted((row["token_ids"], row["logprobs"], row["reward"]) for row in run.rollouts(0))

    data = {"rollouts": "run/rollouts/000000.jsonl"}
    run = train({"model": "model", "data": data, "rollout": {"prompts": 2}, "steps": 1, "output": "again"})
    assert drawn(run) == drawn(offbeat.Run("run"))


def test_episodes_of_format_version_2_resume_and_are_trained_on(v1):
    shutil.copytree(Path(__file__).parent / "stored/v2/episodes", ".", dirs_exist_ok=True)
    queued = json.loads(Path("game/checkpoints/step-000001/queue/000001.jsonl").read_text())
    first = queued["groups"][0]["completions"][0]
    run = offbeat.resume("game")
    row = next(run.rollouts(1))
    assert (row["loss_mask"], row["messages"]) == (
        first["sample"]["loss_mask"],
        first["transcript"]["messages"],
    )
    data = {"rollouts": "game/rollouts/000000.jsonl"}
    again = train({"model": "model", "data": data, "rollout": {"prompts": 1}, "steps": 1, "output": "again"})
    assert list(again.rollouts(0)) == list(run.rollouts(0)) and again.metrics[0]["turns"] == 2


def test_every_key_of_format_version_1_keeps_its_default(v1):
    assert load_config("defaults.yaml") == load_config(
        {"lora": {}, "mel": {}, "cluster": {}, "optim.lr": 1e-6}
    )


def test_a_sweep_of_format_version_1_finds_its_folders_again(v1):
    settings = ["grpo_slow", "grpo_lr-0.001", "wide_slow", "wide_lr-0.001"]
    folders = [str(job.folder) for job in load_sweep("sweep.yaml").jobs]
    assert folders == [f"sweep/{setting}_seed{seed}" for seed in (0, 1) for setting in settings]


def test_presets_and_recipes_keep_their_names():
    for name in PRESETS.split():
        assert offbeat.Config(algorithm=name).algorithm.name == name
    for name in RECIPES.split():
        assert read_config(name)["model"]


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command([command, "--help"])
    assert set(FLAGS[command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


def test_python_keeps_its_names():
    first_arguments = {"train": "config", "resume": "run", "evaluate": "model_or_run", "Run": "path"}
    for name, argument in first_arguments.items():
        assert next(iter(inspect.signature(getattr(offbeat, name)).parameters)) == argument
    assert {"status", "config", "metrics", "evals", "rollouts", "lessons"} <= set(dir(offbeat.Run))
    with pytest.raises(ValueError, match="steps"):
        offbeat.Config(steps=-1)
