"""Start and compare whole runs."""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from offbeat import launch
from offbeat.config import load_config
from offbeat.runs.run import is_run


def train(settings, progress=None, **changes):
    """`offbeat.train`, less the report."""
    return launch.start(load_config(settings, changes), progress)


def weights(run):
    return load_file(max(run.path.glob("checkpoints/step-*")) / "weights.safetensors")


def untimed(run):
    return [
        {k: v for k, v in row.items() if "seconds" not in k and k != "mel/time_share"} for row in run.metrics
    ]


def assert_same_run(first, second, evals=True):
    assert untimed(first) == untimed(second)
    assert list(first.rollouts()) == list(second.rollouts())
    assert list(first.lessons()) == list(second.lessons())
    assert not evals or first.evals == second.evals
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


def train_or_resume(settings, die_at=None):
    """For a child process, which kills itself the `die_at`th time it touches a file, or returns the count."""
    changes = itertools.count(1)

    def count(event, arguments):
        touches = event in ("open", "os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir")
        if touches and str(arguments[0]).startswith(parent) and next(changes) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    parent = str(Path(settings["output"]).parent)
    sys.addaudithook(count)
    launch.resume(settings["output"]) if is_run(settings["output"]) else train(settings)
    return next(changes)
