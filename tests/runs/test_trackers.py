import importlib.util
import os
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from offbeat.config import Config
from offbeat.errors import InputError
from offbeat.runs.trackers import Trackers
from offbeat.trainer.setup import check_installed

TENSORBOARD = Config(log={"trackers": ["tensorboard"]})

TWO_SITTINGS = """
import pathlib
from offbeat.config import Config
from offbeat.runs.trackers import Trackers
for start in (0, 1):
    trackers = Trackers(Config(log={"trackers": ["wandb"]}), pathlib.Path("run"), start)
    trackers.log(start, {"some_metric": 0.125 + start, "missing": None})
    trackers.close()
"""


def test_tensorboard_continues_after_a_resume_without_doubled_steps(tmp_path):
    for start, value in ((0, 0.25), (2, 0.5)):
        trackers = Trackers(TENSORBOARD, tmp_path, start)
        for step in range(start, start + 3):
            trackers.log(step, {"step": step, "reward": value, "kl": None})
        trackers.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Tags()["scalars"] == ["reward"]
    assert [(event.step, event.value) for event in events.Scalars("reward")] == list(
        enumerate([0.25, 0.25, 0.5, 0.5, 0.5])
    )


def test_wandb_offline_keeps_one_id_and_no_secret(tmp_path):
    secret = "5ec2e7" * 6 + "abcd"
    environment = {key: value for key, value in os.environ.items() if not key.startswith("WANDB_")}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    environment |= {"WANDB_API_KEY": secret, "HF_TOKEN": secret}
    subprocess.run([sys.executable, "-c", TWO_SITTINGS, secret], cwd=tmp_path, env=environment, check=True)
    records = list((tmp_path / "run").rglob("*.wandb"))
    assert len({file.name for file in records}) == 1
    logged = b"".join(file.read_bytes() for file in records)
    assert all(part in logged for part in (b"some_metric", b"0.125", b"1.125"))
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert [file for file in files if secret.encode() in file.read_bytes()] == []


def test_a_failing_tracker_is_dropped_with_one_warning(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise OSError("disk full")

    trackers = Trackers(TENSORBOARD, tmp_path)
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", fail)
    trackers.log(0, {"reward": 1})
    trackers.log(1, {"reward": 1})
    assert caplog.text.count("disk full") == 1


def test_a_missing_tracker_names_its_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"offbeat\[tensorboard\]"):
        check_installed(TENSORBOARD)
