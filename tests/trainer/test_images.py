"""Whole runs on problems that have pictures."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import tiny_pictures
from runs_support import assert_replayed, assert_same_run, train, untimed
from tiny_pictures import picture

import offbeat
from offbeat.commands import check
from offbeat.commands.sample import sample
from offbeat.config import load_config
from offbeat.errors import InputError, Interrupted
from offbeat.report.report import write_run_report
from offbeat.trainer import launch
from offbeat.trainer.progress import Progress

ROWS = [{"prompt": "what is it?", "image": picture(i), "answer": str(i)} for i in range(5)]


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return tiny_pictures.save(tmp_path_factory.mktemp("vision"), "qwen2_5_vl")


@pytest.fixture
def settings(settings, vision_model):
    return settings | {"model": vision_model, "data": {"train": ROWS, "eval": ROWS[:2]}, "steps": 2}


class StopAfterOneStep(Progress):
    def on_step(self, metrics):
        signal.raise_signal(signal.SIGINT)


def test_a_stale_lora_run_with_mel_resumes_exactly_and_shows_its_pictures(settings, tmp_path):
    settings |= {"schedule": {"sync_interval": 2}, "lora": {}, "mel": {"max_tokens": 4}}
    whole = train(settings, output=tmp_path / "whole")
    with pytest.raises(Interrupted):
        train(settings, StopAfterOneStep())
    (queued,) = (tmp_path / "run").glob("checkpoints/*/queue/*.jsonl")
    assert json.loads(queued.read_text())["format_version"] == 6
    run = launch.resume(tmp_path / "run")
    assert_same_run(run, whole)
    assert run.metrics[0]["sampler_gap"] < 1e-4 and any(x["verdict"] == "kept" for x in run.lessons())
    line = next(run.rollouts())
    assert line["format_version"] == 6 and (run.path / "rollouts" / line["images"][0]).is_file()
    assert write_run_report(run).read_text().count('<img src="data:image/png') >= 6
    assert offbeat.evaluate(run.path).items() <= run.evals[-1].items()


def test_a_sampled_file_trains_as_an_offline_run_does_wherever_it_is_moved(settings, tmp_path):
    settings |= {"data": {"train": ROWS}}
    offline = train(settings, schedule={"offline": True}, output=tmp_path / "offline")
    sample(load_config(settings), tmp_path / "made/rollouts.jsonl")
    file = shutil.move(tmp_path / "made", tmp_path / "moved") / "rollouts.jsonl"
    settings |= {"data": {"rollouts": str(file)}}
    assert [row["grad_norm"] for row in untimed(train(settings))] == [r["grad_norm"] for r in offline.metrics]
    with pytest.raises(
        InputError, match=r"rollouts\.jsonl line 1: its prompt_ids have 6 tokens for pictures"
    ):
        train(
            settings,
            output=tmp_path / "other",
            **{"data.processor_kwargs": {"size": {"shortest_edge": 16, "longest_edge": 1600}}},
        )


class Game:
    def reset(self, seed):
        return "go on", {}

    def step(self, action):
        return "again", float(action[:1] < "h"), False, False, {}


def test_an_episode_keeps_its_picture_through_all_its_turns(settings):
    rollout = settings["rollout"] | {"max_tokens": 80, "turn_tokens": 4, "max_turns": 3}
    run = train(settings | {"reward": None}, gym=Game, rollout=rollout, steps=1)
    assert run.metrics[0]["sampler_gap"] < 1e-4 and run.metrics[0]["turns"] == 3
    assert all(row["prompt_ids"].count(tiny_pictures.PLACEHOLDER) == 6 for row in run.rollouts())


def test_check_counts_a_picture_s_tokens(settings):
    report = check.check(load_config(settings, {"data.eval": None}))
    assert report["example"]["rendered"].startswith(
        f"user:<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>what"
    )
    assert not any("repeat" in warning for warning in report["warnings"])


def test_what_cannot_take_pictures_is_refused_before_a_model_loads(settings, tiny_model, monkeypatch):
    monkeypatch.delattr("offbeat.models.loading.load_module")
    for changes, message in [
        ({"model": tiny_model}, "row . has a picture, but .* is a text model"),
        ({"mel": {"analyst": tiny_model}}, "row . has a picture, but mel.analyst"),
        ({"agent": lambda row, base_url, api_key: 1}, "row . has a picture, but an agent"),
        ({"data.processor_kwargs": {"do_resise": 1}}, "do_resise is no option .* Did you mean do_resize"),
    ]:
        with pytest.raises(InputError, match=message):
            train(settings, **changes)
    with pytest.raises(InputError, match="row 1 has a picture, but vLLM"):
        offbeat.evaluate(settings["model"], data={"eval": ROWS}, rollout={"engine": "vllm"})


def test_a_stored_run_of_format_version_3_resumes_and_is_trained_on(tmp_path, monkeypatch):
    for folder in ("v1", "v3/pictures"):
        shutil.copytree(Path(__file__).parent.parent / "stored" / folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run = launch.resume("looking")
    queued = next(run.rollouts(1))
    assert (queued["completion"], queued["images"]) == (
        "u u",
        ["../pictures/abaea4f2930dafddbf3ee307987c140b.png"],
    )
    data = {"rollouts": "looking/rollouts/000000.jsonl"}
    again = train({"model": "seeing", "data": data, "rollout": {"prompts": 1}, "steps": 1}, dtype="float32")
    assert_replayed(again, run)
    assert again.metrics[0]["sampler_gap"] < 1e-4


def test_sft_learns_each_answer_with_its_picture(settings):
    def loss(order, output):
        rows = [ROWS[seen] | {"answer": str(said)} for said, seen in enumerate(order)]
        changes = {
            "data": {"train": rows},
            "algorithm": "sft",
            "steps": 1,
            "output": settings["output"] + output,
        }
        return train(settings | changes).metrics[0]["loss"]

    assert loss([0, 1, 2], "a") != pytest.approx(loss([1, 2, 0], "b"), abs=1e-3)
