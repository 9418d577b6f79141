"""Start and compare whole runs."""

import gc
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from offbeat.config import load_config
from offbeat.runs.checkpoints import read_into, stored_shapes, write_whole
from offbeat.runs.run import is_run
from offbeat.trainer import launch


def train(settings, progress=None, **changes):
    """`offbeat.train`, less the report."""
    return launch.start(load_config(settings, changes), progress)


def save_now(store, step, tensors, keep):
    store.save(step, lambda folder: write_whole(folder, tensors), [], keep).whole.result()


def stored(checkpoint, stem):
    tensors = {name: torch.empty(shape) for name, shape in stored_shapes(checkpoint, stem).items()}
    read_into(checkpoint, {stem: tensors})
    return tensors


def weights(run):
    return stored(max(run.path.glob("checkpoints/step-*")), "weights")


def assert_replayed(again, old):
    """A run on an earlier version's rollouts logs each of their columns as it was, in the newest version."""
    for line, before in zip(again.rollouts(0), old.rollouts(0), strict=True):
        assert {key: line[key] for key in before} == before | {"format_version": 6}


def untimed(run):
    return [
        {k: v for k, v in row.items() if "seconds" not in k and k != "mel/time_share"} for row in run.metrics
    ]


def assert_same_run(first, second, evals=True):
    assert untimed(first) == untimed(second)
    ours, theirs = (
        [line | {"model": ""} for line in run.rollouts()] for run in (first, second)
    )  # it may move
    assert ours == theirs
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


def kill_runs(settings, folders, seed):
    """For a child process, which makes the unbroken run and a killed one in each folder, and gives their exit codes.

    A process's first run takes several times as long as the next, so they are forks of one that has had its first.
    """
    torch.set_num_threads(1)  # a fork survives neither OpenMP's threads nor autograd's for a GPU
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    train(settings, steps=1, output=settings["output"] + "-first")
    gc.freeze()  # a collection in a fork would copy every page
    forks, draws, codes = multiprocessing.get_context("fork"), random.Random(seed), []
    with ProcessPoolExecutor(1, forks) as pool:
        changes = pool.submit(train_or_resume, settings).result()
    for kill, folder in enumerate(folders):
        # The first kill lands at whatever the run is doing, and the others between two changes to the folder.
        die_at = draws.randrange(1, changes - 9) if kill else None
        child = forks.Process(target=train_or_resume, args=(settings | {"output": folder}, die_at))
        child.start()
        if not kill:
            while child.is_alive() and not Path(folder, "rollouts").exists():
                time.sleep(0.002)
            time.sleep(draws.uniform(0, 0.03))
            child.kill()
        child.join()
        codes.append(child.exitcode)
    return codes


def relative_error(found, expected):
    """Of two sets of named tensors, taken as one vector."""
    assert {name: t.shape for name, t in found.items()} == {name: t.shape for name, t in expected.items()}
    found, expected = (torch.cat([side[name].flatten() for name in expected]) for side in (found, expected))
    return float((found - expected).norm() / expected.norm())


def _measured(row):
    return {key: value for key, value in row.items() if value is not None}


def assert_close_runs(found, expected):
    """The same draws, and numbers that differ only as sums do when they are taken in another order."""
    for ours, theirs in zip(found.rollouts(), expected.rollouts(), strict=True):
        for key in ("logprobs", "teacher_logprobs"):
            assert ours.pop(key, []) == pytest.approx(theirs.pop(key, []), abs=1e-4)
        assert ours == theirs
    assert list(found.lessons()) == list(expected.lessons())
    assert found.evals == expected.evals
    for ours, theirs in zip(untimed(found), untimed(expected), strict=True):
        assert _measured(ours) == pytest.approx(_measured(theirs), rel=1e-4, abs=1e-5)
    for checkpoint in sorted(expected.path.glob("checkpoints/step-*")):
        # Adam's first moment is a running mean of the gradients, and after one step a tenth of the gradient.
        states = (
            stored(run.path / "checkpoints" / checkpoint.name, "optimiser") for run in (found, expected)
        )
        assert (
            relative_error(*({k: v for k, v in s.items() if k.endswith("/exp_avg")} for s in states)) < 1e-5
        )
    assert relative_error(weights(found), weights(expected)) < 1e-5
