from types import SimpleNamespace

from offbeat.trainer import progress


def test_the_first_step_tells_how_long_the_run_will_take(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    shown = progress.Progress()
    shown.on_start(0, 100)
    clock.now += 300
    shown.on_eval({"version": 0})
    clock.now += 60
    shown.on_step({"step": 0, "tokens": 600, "seconds": 60, "reward": 0.5})
    assert capsys.readouterr().err.endswith("1:44:00 left\n")  # 99 steps and the last evaluation
