"""A private Ray with real workers, against one process."""

import os
import signal
import socket

import pytest
import tiny
import torch
import transformers
from runs_support import assert_close_runs, relative_error, train, weights

import offbeat
from offbeat.errors import InputError, Interrupted
from offbeat.trainer import launch

MEL = {"max_tokens": 5, "control": True}


def test_two_and_two_on_shared_cores_equal_one_process_on_policy(settings, watch, tmp_path):
    settings |= {"mel": MEL, "algorithm": {"name": "grpo", "kl_coef": 0.1}}
    settings["teacher"] = {"model": tiny.save(tmp_path / "teacher", "qwen3"), "weight": 0.1}
    run = train(settings, watch, cluster={"samplers": 2, "learners": 2, "colocate": True})
    assert_close_runs(run, train(settings, output=tmp_path / "alone"))
    assert any(row["mel/nll"] for row in run.metrics) and all(row["teacher_kl"] for row in run.metrics)
    saved = transformers.AutoModelForCausalLM.from_pretrained(run.path / "model")
    assert relative_error(saved.state_dict(), weights(run)) == 0
    assert len(list(run.path.glob("checkpoints/step-000004/weights/shard-*"))) == 2
    watch.assert_only_loopback()
    watch.assert_nothing_left()


@pytest.mark.slow_cluster
def test_lost_workers_and_a_stop_change_nothing(settings, watch, tmp_path, caplog):
    """With sampling and learning overlapped, so that each blow lands with a batch on its way."""
    settings |= {
        "schedule": {"sync_offset": 1},
        "steps": 8,
        "checkpoint": {"every": 2, "keep": 9},
        "mel": MEL,
    }
    watch.actions = {
        0: lambda: watch.workers("EngineWorker")[0].kill(),
        2: lambda: watch.workers("LearnerWorker")[0].kill(),
        4: lambda: os.kill(os.getpid(), signal.SIGTERM),
    }
    with pytest.raises(Interrupted, match="from step 5"):
        train(settings, watch, cluster={"samplers": 1, "learners": 2})
    assert "Sampler 0 was lost" in caplog.text and "Resuming from step 2" in caplog.text
    watch.assert_nothing_left()

    run = launch.resume(settings["output"], {"cluster.learners": 1}, watch)
    assert [row["staleness"] for row in run.metrics] == [0] + [1] * 7
    alone = train(settings, output=tmp_path / "alone")
    assert_close_runs(run, alone)
    watch.assert_nothing_left()

    extended = offbeat.resume(run, cluster=None, steps=9)
    assert relative_error(weights(extended), weights(launch.resume(alone.path, {"steps": 9}))) < 1e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_gpus_that_are_not_there_fail_at_once_and_leave_no_folder(settings):
    with pytest.raises(InputError, match="device is cuda, but torch finds no such device"):
        train(settings, cluster={"cpus": 1}, device="cuda")
    assert not os.path.lexists(settings["output"])


def test_an_address_with_no_cluster_is_named(settings):
    with pytest.raises(InputError, match="must be local, auto or host:port"):
        train(settings, cluster={"address": "nowhere"})
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="No Ray cluster answers"):
            train(settings, cluster={"address": f"127.0.0.1:{closed.getsockname()[1]}"})
