import pytest
import yaml

from offbeat.cli import studies as commands
from offbeat.errors import InputError, Interrupted, RunError
from offbeat.jobs import launch
from offbeat.runs import Run


@pytest.fixture
def sweep_file(settings, tmp_path):
    def write(**content):
        file = tmp_path / "sweep.yaml"
        file.write_text(yaml.safe_dump({"base": settings, "output": str(tmp_path / "s"), **content}))
        return file

    return write


def test_a_sweep_trains_pools_skips_and_notices_changes(sweep_file, tmp_path, capsys):
    file = sweep_file(
        grid={"algorithm": [{"name": "grpo", "label": "ours"}]}, seeds=[0, 1], keep_weights=False
    )
    commands.sweep(file, [])
    assert capsys.readouterr().out.strip() == str(tmp_path / "s/report.html")
    assert "2 runs of 1 setting" in (tmp_path / "s/report.html").read_text()
    run = tmp_path / "s/ours_seed1"
    assert (Run(run).status, Run(run).config.seed) == ("finished", 1)
    assert {"model", "checkpoints", "report.html"} & {child.name for child in run.iterdir()} == {
        "report.html"
    }

    written = (run / "metrics.jsonl").stat().st_mtime_ns
    commands.sweep(file, [])
    assert (run / "metrics.jsonl").stat().st_mtime_ns == written
    with pytest.raises(InputError, match="steps is 3 there and 4 now"):
        commands.sweep(file, ["steps=4"])


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_a_run_on_other_data_is_not_passed_off_as_finished(sweep_file, tmp_path, holdout):
    file, words = sweep_file(seeds=[0, 1]), ["steps=1", f"data.holdout={holdout}"]
    commands.sweep(file, words)
    commands.sweep(file, words)
    rows = tmp_path / "train.jsonl"
    rows.write_text(rows.read_text().replace('"0"', '"1"'))
    with pytest.raises(InputError, match=r"data has changed since .*seed0"):
        commands.sweep(file, words)


def test_a_failed_run_does_not_stop_the_others(sweep_file, settings, tmp_path):
    models = [
        {"label": "lost", "value": str(tmp_path / "lost")},
        {"label": "here", "value": settings["model"]},
    ]
    with pytest.raises(RunError, match=r"1 of 2 runs failed.*\n  lost_seed0: "):
        commands.sweep(sweep_file(grid={"model": models}), [])
    assert Run(tmp_path / "s/here_seed0").status == "finished"
    assert (tmp_path / "s/here_seed0/model").is_dir()
    assert (tmp_path / "s/report.html").is_file()


def test_an_interrupted_sweep_stops_and_later_resumes(sweep_file, tmp_path, monkeypatch):
    file, start = sweep_file(seeds=[0, 1]), launch.start

    def start_then_stop(config, progress):
        record = start(config, progress=progress).path / "run.json"
        record.write_text(record.read_text().replace('"finished"', '"interrupted"'))
        raise Interrupted

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(launch, "start", start_then_stop)
        commands.sweep(file, [])
    assert Run(tmp_path / "s/seed0").status == "interrupted"
    assert not (tmp_path / "s/seed1").exists()
    commands.sweep(file, [])
    runs = [Run(tmp_path / f"s/seed{seed}") for seed in (0, 1)]
    assert [(run.status, len(run.metrics)) for run in runs] == [("finished", 3)] * 2
