"""`offbeat sweep --jobs`."""

import contextlib
import multiprocessing
import subprocess
import sys
import time

import psutil
import pytest
import yaml
from runs_support import assert_close_runs, train

from offbeat.cli.parsing import run_command
from offbeat.errors import RunError
from offbeat.runs import Run
from offbeat.sweeps.processes import shares


def test_slots_share_the_cores_and_the_gpus():
    assert [one["CUDA_VISIBLE_DEVICES"] for one in shares(2, 8, "0123")] == ["0,2", "1,3"]
    assert [one["CUDA_VISIBLE_DEVICES"] for one in shares(3, 8, "45")] == ["4", "5", "4"]
    assert [one["OFFBEAT_RUNS_PER_GPU"] for one in shares(3, 8, "45")] == ["2", "1", "2"]
    assert shares(3, 8, []) == [{"OMP_NUM_THREADS": "2"}] * 3


def test_a_run_whose_process_dies_leaves_the_others_to_finish(settings, tmp_path, monkeypatch):
    """These processes are forked, which saves their imports. The next test's are spawned, as a user's are."""
    forking = multiprocessing.get_context("forkserver")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: forking)
    (tmp_path / "dies.py").write_text("import os\nos._exit(7)")
    grid = {
        "reward": [
            {"label": "dies", "value": f"{tmp_path}/dies.py:f"},
            {"label": "lives", "value": settings["reward"]},
        ]
    }
    base = {key: value for key, value in settings.items() if key != "output"}
    (tmp_path / "sweep.yaml").write_text(
        yaml.safe_dump({"base": base, "grid": grid, "output": str(tmp_path / "out")})
    )
    with pytest.raises(
        RunError, match=r"(?s)1 of 2 runs failed.*dies_seed0: Its process ended with status 7"
    ):
        run_command(["sweep", str(tmp_path / "sweep.yaml"), "--jobs", "2"])
    assert_close_runs(Run(tmp_path / "out/lives_seed0"), train(settings))


def test_the_runs_of_a_killed_sweep_save_and_stop(settings, tmp_path):
    base = {key: value for key, value in settings.items() if key != "output"}
    base |= {"steps": 10**6, "checkpoint": {"every": 0}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"base": base, "output": str(tmp_path / "out")}))
    command = [sys.executable, "-m", "offbeat", "sweep", tmp_path / "sweep.yaml", "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as sweep:
        assert any("seed0: step" in line for line in sweep.stderr)
        children = psutil.Process(sweep.pid).children(recursive=True)
        sweep.kill()
    try:
        deadline = time.monotonic() + 60
        while (run := Run(tmp_path / "out/seed0")).status == "running" and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    assert run.status == "interrupted"
    assert (run.path / f"checkpoints/step-{len(run.metrics):06d}").is_dir()
