import shutil
import signal

import pytest
import tiny
import yaml
from agents_support import save_caller
from runs_support import train

import offbeat
from offbeat.cli import commands
from offbeat.errors import InputError, Interrupted, RunError
from offbeat.report import report
from offbeat.report.options import Options
from offbeat.report.pooling import find_runs
from offbeat.report.report import analyse
from offbeat.runs import Run
from offbeat.runs.checkpoints import Checkpoints
from offbeat.runs.files import sha256
from offbeat.runs.run import read_record
from offbeat.sweeps import sweep as sweeping
from offbeat.trainer import launch

pytestmark = pytest.mark.usefixtures("fakes")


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


MASK = "def band(ratio, advantage):\n    return ratio < {}\n"


@pytest.mark.parametrize("name", ["mine.py", "prompts.yaml", "reward.py", "rules.py"])
def test_an_edited_file_is_neither_skipped_nor_pooled(sweep_file, tmp_path, name):
    (tmp_path / "mine.py").write_text("import rules\n" + MASK.format(2))
    (tmp_path / "rules.py").write_text("")
    (tmp_path / "prompts.yaml").write_text("replay: '{lesson} {question}'\n")
    own = [f"algorithm.mask={tmp_path}/mine.py:band", f"mel.prompts={tmp_path}/prompts.yaml"]
    file, words = sweep_file(), ["steps=1", "mel.max_tokens=2", *own]
    commands.sweep(file, words)
    commands.sweep(file, [*words, "seeds=[0,1]"])
    (tmp_path / name).write_text((tmp_path / name).read_text() + "# edited\n")
    with pytest.raises(InputError, match=rf"{name} has changed since .*seed0"):
        commands.sweep(file, [*words, "seeds=[0,1,2]"])
    commands.sweep(file, [*words, "seeds=[2]"])
    pools = analyse(find_runs([tmp_path / "s"]), Options()).pools
    assert sorted([trial.config.seed for trial in pool.trials] for pool in pools) == [[0, 1], [2]]
    assert pools[0].label != pools[1].label


GAME = """
class Game:
    def reset(self, seed=None):
        return "go", {}

    def step(self, action):
        return "", float(action < "h"), True, False, {}
"""


def test_an_edited_game_is_not_pooled_and_a_resume_records_it(sweep_file, settings, tmp_path, caplog):
    (game := tmp_path / "game.py").write_text(GAME)
    settings |= {"model": save_caller(tmp_path / "chat"), "gym": f"{game}:Game", "steps": 1}
    settings |= {"data": {}, "reward": None, "rollout": {"prompts": 1, "max_tokens": 40, "turn_tokens": 2}}
    commands.sweep(sweep_file(seeds=[0, 1]), [])
    game.write_text(GAME.replace('"h"', '"m"'))
    with pytest.raises(InputError, match=r"game\.py has changed since .*seed0"):
        commands.sweep(sweep_file(seeds=[0, 1, 2]), [])
    commands.sweep(sweep_file(seeds=[2]), [])
    pools = analyse(find_runs([tmp_path / "s"]), Options()).pools
    assert sorted([trial.config.seed for trial in pool.trials] for pool in pools) == [[0, 1], [2]]

    first, second = read_record(offbeat.resume(tmp_path / "s/seed0", steps=2).path)["code"]
    assert (first["from_step"], second) == (0, {"from_step": 1, "sha256": {"game.py": sha256(game)}})
    assert "game.py is not the code on record" in caplog.text


def test_a_generators_seeds_are_pooled_until_its_file_is_edited(settings, tmp_path):
    code = "def rows(seed):\n    while True:\n        yield {'prompt': f'say {seed}'}\n"
    for seed in range(3):
        (tmp_path / "rows.py").write_text(code + "# edited" * (seed == 2))
        train(
            settings,
            data={"train": f"{tmp_path}/rows.py:rows"},
            steps=1,
            seed=seed,
            output=tmp_path / f"s/{seed}",
        )
    pools = analyse(find_runs([tmp_path / "s"]), Options()).pools
    assert [len(pool.trials) for pool in pools] == [2, 1]


def test_runs_from_other_weights_under_one_name_are_not_pooled(settings, tmp_path):
    for seed, layers in enumerate((1, 2)):
        model = tiny.save(tmp_path / "warm", num_hidden_layers=layers)
        train(settings, model=model, steps=1, seed=seed, output=tmp_path / f"s/{seed}")
    assert len(analyse(find_runs([tmp_path / "s"]), Options()).pools) == 2


def test_a_key_that_sft_would_ignore_stops_a_sweep_before_its_first_run(sweep_file, tmp_path):
    with pytest.raises(InputError, match=r"In the run sft_.*algorithm\.kl_coef would do nothing"):
        commands.sweep(sweep_file(grid={"algorithm": ["grpo", "sft"], "algorithm.kl_coef": [0.1]}), [])
    assert not (tmp_path / "s").exists()


COUNTING = """
import neighbour
calls = []
def count(completions, log_metric, **columns):
    import late.inner
    for name, seen in (("own", calls), ("near", neighbour.calls), ("late", late.inner.calls)):
        seen.append(1)
        log_metric(name, len(seen))
    return [float(i % 2) for i in range(len(completions))]
"""


def test_runs_share_no_globals(sweep_file, settings, tmp_path):
    (tmp_path / "late").mkdir()
    for name, text in {"count": COUNTING, "neighbour": "calls = []", "late/inner": "calls = []"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    settings |= {"reward": f"{tmp_path}/count.py:count", "steps": 1}
    runs = [offbeat.train(settings, output=tmp_path / name) for name in "ab"]
    commands.sweep(sweep_file(seeds=[0, 1]), [])
    runs += find_runs([tmp_path / "s"])
    assert [[run.metrics[0][key] for key in ("own", "near", "late")] for run in runs] == [[1, 1, 1]] * 4


def test_a_failed_run_keeps_its_traceback_until_it_succeeds(sweep_file, settings, tmp_path):
    reward = tmp_path / "reward.py"
    mended = reward.read_text()
    reward.write_text("def starts_low(completions, **columns):\n    return 1 / 0\n")
    kept = tmp_path / "s/seed0.traceback.txt"
    with pytest.raises(RunError, match=str(kept)):
        commands.sweep(sweep_file(), ["steps=1"])
    assert 'reward.py", line 2, in starts_low' in kept.read_text()
    reward.write_text(mended)
    commands.sweep(sweep_file(), ["steps=1"])
    assert not kept.exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    ("owner", "name", "finished"),
    [
        (Checkpoints, "save", ["seed0"]),
        (report, "analyse", ["seed0"]),
        (shutil, "rmtree", ["seed0"]),
        (sweeping, "write_report", ["seed0", "seed1"]),
    ],
)
def test_a_signal_at_any_time_stops_the_sweep(
    sweep_file, tmp_path, monkeypatch, number, owner, name, finished
):
    original, signals = getattr(owner, name), [number]

    def signal_first(*arguments, **keywords):
        if signals and (name != "rmtree" or str(arguments[0]).endswith("seed0/model")):
            signal.raise_signal(signals.pop())
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, signal_first)
    with pytest.raises(KeyboardInterrupt):
        commands.sweep(sweep_file(seeds=[0, 1], keep_weights=False), ["steps=1"])
    runs = find_runs([tmp_path / "s"])
    assert [(run.path.name, run.status) for run in runs] == [(run, "finished") for run in finished]
    assert all((run.path / "report.html").is_file() for run in runs)
    assert (tmp_path / "s/report.html").is_file() == (len(finished) == 2)
