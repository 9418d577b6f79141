"""A picture that a tool returns is shown to a vision model, and is an error for a text model."""

import signal

import pytest
import tiny_pictures
from agents_support import END, call, play_one
from runs_support import assert_same_run, train
from tiny_pictures import picture

from offbeat.chat.calls import Call
from offbeat.chat.renderer import Renderer
from offbeat.errors import Interrupted
from offbeat.trainer import launch
from offbeat.trainer.progress import Progress


def look() -> list:
    """Take two screenshots."""
    return [picture(1), {"type": "text", "text": "and " * 40}, {"type": "image", "image": picture(2)}]


def by_chance(completion_ids, **columns):
    return [float(sum(ids) % 7) for ids in completion_ids]


class StopAfterOneStep(Progress):
    def on_step(self, metrics):
        signal.raise_signal(signal.SIGINT)


@pytest.fixture
def settings(settings, monkeypatch):
    """The tiny models write no calls, so each of their turns is read as one."""

    def read(self, context, sample, tools):
        return {"role": "assistant", "content": self.text(sample)}, [Call("look")]

    monkeypatch.setattr(Renderer, "read", read)
    monkeypatch.setattr(Renderer, "check_calls", lambda self: None)
    monkeypatch.setattr(
        "offbeat.chat.prelude.tools_described", lambda example: ""
    )  # it would fill their context
    rollout = {
        "prompts": 2,
        "group_size": 3,
        "max_tokens": 110,
        "turn_tokens": 3,
        "max_turns": 2,
        "tool_tokens": 60,
    }
    return settings | {"tools": [look], "rollout": rollout, "steps": 1, "reward": by_chance}


@pytest.mark.parametrize(("kind", "each"), [("qwen2_5_vl", 6), ("gemma3", 4)])
def test_the_learner_sees_the_pictures_that_the_sampler_saw(kind, each, settings, tmp_path):
    settings |= {
        "model": tiny_pictures.save(tmp_path / "vision", kind),
        "data.processor_kwargs": {} if kind == "gemma3" else None,
    }
    run = train(settings)
    shown = [line for line in run.rollouts() if "tool_images" in line]
    assert run.metrics[0]["sampler_gap"] < 1e-4 and len(shown) >= 4
    for line in shown:
        theirs = [token for token, own in zip(line["token_ids"], line["loss_mask"], strict=True) if not own]
        assert theirs.count(tiny_pictures.PLACEHOLDER) == 2 * each and len(line["tool_images"]) == 2
        assert (
            line["messages"][1]["content"].count("<image>") == 2 and "cut]" in line["messages"][1]["content"]
        )


def test_they_wait_in_a_checkpoint_and_train_offline(settings, tmp_path):
    settings |= {
        "model": tiny_pictures.save(tmp_path / "vision", "idefics3"),
        "schedule": {"sync_interval": 2},
        "steps": 2,
    }
    whole = train(settings, output=tmp_path / "whole")
    with pytest.raises(Interrupted):
        train(settings, StopAfterOneStep())
    assert_same_run(launch.resume(tmp_path / "run", {"tools": [look], "reward": by_chance}), whole)
    offline = train(
        settings | {"tools": [], "schedule": {}, "data": {"rollouts": str(whole.path)}},
        output=tmp_path / "offline",
    )
    assert offline.metrics[0]["grad_norm"] == pytest.approx(whole.metrics[0]["grad_norm"]) != 0


def test_a_text_model_gets_an_error():
    done, _ = play_one([call("look") + END, "3" + END], tools=[look])
    assert (
        done.messages[1]["content"] == "Error: look returned a picture, which cannot be shown to this model"
    )
