from types import SimpleNamespace

import pytest

from offbeat.config import load_config
from offbeat.trainer import launch, progress


@pytest.mark.parametrize("interval", [1, 20])
def test_the_first_step_tells_how_long_the_run_will_take(monkeypatch, capsys, interval):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    shown = progress.Progress()
    shown.on_start(0, 100)
    clock.now += 300
    shown.on_eval({"version": 0})
    seconds = 40 * interval + 20  # a batch takes 40 s to sample, and 20 s to learn from
    clock.now += seconds
    shown.on_sampled(interval)
    shown.on_step({"step": 0, "tokens": 600, "seconds": seconds, "seconds/learning": 20, "reward": 0.5})
    left = {1: "1:44:00", 20: "1:31:20"}[interval]  # 99 updates, 99 or 80 batches, and the last evaluation
    assert capsys.readouterr().err.endswith(f"{left} left\n")


def test_progress_hears_how_far_sampling_has_come(settings):
    heard = []

    class Hearing(progress.Progress):
        def on_sampled(self, steps):
            heard.append(steps)

    launch.start(load_config(settings, {"steps": 3, "schedule.sync_interval": 2}), Hearing())
    assert heard == [2, 2, 3]
