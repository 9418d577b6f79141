import csv
import itertools
import re
import subprocess
import sys

import pytest

from offbeat.cli.parsing import run_command
from offbeat.errors import InputError
from offbeat.report import figures
from offbeat.report.labels import write_manifest
from offbeat.report.options import Goal, Options
from offbeat.report.pooling import find_runs
from offbeat.report.report import analyse, write_report, write_run_report
from offbeat.runs import Run


def study_of(folder, **options):
    return analyse(find_runs([folder]), Options(**options))


def places(study):
    return [(pool.column, pool.label, len(pool.trials)) for pool in study.pools]


def read_csv(file):
    return list(csv.DictReader(file.read_text().splitlines()))


@pytest.fixture
def grid(make_run, tmp_path):
    for column, schedule in enumerate([{"sync_interval": 20}, {"offline": True}]):
        for name in ("grpo", "reinforce"):
            for seed in (0, 1):
                rewards = [0.1 * seed, 0.5, 0.6]
                make_run(f"s/{column}{name}{seed}", rewards, algorithm=name, schedule=schedule, seed=seed)
    return tmp_path / "s"


def test_columns_are_schedules_colours_are_methods_and_bands_span_seeds(grid):
    study = study_of(grid, log=("kl",))
    assert places(study) == [
        (column, name, 2) for column in ("sync_interval=20", "offline") for name in ("grpo", "reinforce")
    ]
    line = study.curves["reward"][study.pools[0]]
    assert (line.low[0], line.mean[0], line.high[0]) == (0, 0.05, 0.1)
    panels = figures.draw(study.curves, study.pools, study.log).axes
    assert [axes.get_yscale() for axes in panels] == ["linear"] * 4 + ["log"] * 2
    assert {tuple(line.get_color() for line in axes.lines) for axes in panels} == {("#0072B2", "#D55E00")}


def test_columns_and_colours_can_be_chosen(grid):
    assert places(study_of(grid, columns=("algorithm",)))[0] == ("grpo", "sync_interval=20", 2)
    assert places(study_of(grid, columns=("none",)))[0] == ("", "grpo, sync_interval=20", 2)
    pool = study_of(grid, colours=("schedule",)).pools[0]
    assert (pool.column, pool.colour, pool.dashes) == ("", "sync_interval=20", "grpo")


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [
        ({}, {"optim.lr": 1e-5}, ["lr=1e-06", "lr=1e-05"]),
        ({}, {"algorithm.eps_high": 2}, ["eps_high=0.2", "eps_high=2"]),
        ({}, {"schedule.sync_interval": 5}, ["on-policy", "sync_interval=5"]),
        ({"algorithm": "grpo"}, {"algorithm": "mel"}, ["grpo", "mel"]),
        ({}, {"mel": {}}, ["no mel", "mel"]),
        ({"model": "a/m"}, {"model": "b/m"}, ["m (model=a/m)", "m (model=b/m)"]),
    ],
)
def test_any_difference_but_the_seed_keeps_runs_apart(make_run, tmp_path, first, second, labels):
    make_run("a", **first)
    make_run("b", seed=1, **second)
    assert [pool.label for pool in study_of(tmp_path).pools] == labels


def test_runs_on_a_file_that_changed_are_not_pooled(make_run, tmp_path):
    for seed, content in enumerate(["old", "old", "new"]):
        record = {"format_version": 1, "status": "finished", "data_hash": content}
        make_run(str(seed), seed=seed, files={"run.json": [record]})
    assert places(study_of(tmp_path)) == [("", "data.content=old", 2), ("", "data.content=new", 1)]


def test_a_repeat_is_not_another_seed(make_run, tmp_path, caplog):
    make_run("a")
    make_run("b")
    assert places(study_of(tmp_path)) == [("", "rec-oneside-nois", 1)]
    assert "same config and seed" in caplog.text


def test_verdicts(make_run, tmp_path):
    results = {
        "grpo": [0.80, 0.82, 0.81],
        "dapo": [0.75, 0.85, 0.79],
        "gspo": [0.2, 0.22, 0.21],
        "rloo": [0.1],
    }
    for name, accuracies in results.items():
        for seed, accuracy in enumerate(accuracies):
            make_run(f"{name}{seed}", accuracy=accuracy, algorithm=name, seed=seed)
    make_run("grpo9", accuracy=0.0, algorithm="grpo", seed=9, status="failed")
    [table] = study_of(tmp_path).tables
    assert {pool.label: table.standing(pool, "eval/test/accuracy") for pool in table.finals} == {
        "grpo": "highest",
        "dapo": "within noise",
        "gspo": "beyond noise",
        "rloo": "one seed cannot tell",
    }
    assert "1 unfinished, left out" in write_report([tmp_path], tmp_path / "r.html")[0].read_text()


def test_time_to_a_target_ignores_one_lucky_step(make_run):
    run = make_run("a", [0, 1, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1], accuracy=0.9)

    def arrival(text):
        [found] = study_of(run, target=Goal.parse(text)).tables[0].arrivals.values()
        return found.steps, found.seconds

    assert arrival("0.6") == (10, 20)
    assert arrival("accuracy=0.9") == (12, 24)
    assert arrival("2") == (None, None)


def test_the_command_writes_every_file_and_labels_stay_text(make_run, tmp_path, capsys):
    labels = {"a": "=SUM(A1) $\\nope{$", "b": "_<b>wide</b>"}
    make_run("s/a", [-0.5, 0.5, 0.5], algorithm="grpo")
    make_run("s/b", algorithm="dapo")
    write_manifest(tmp_path / "s", {name: {"algorithm": label} for name, label in labels.items()})
    words = [str(tmp_path / "s"), "-o", str(tmp_path / "out/r.html"), "--rows", "reward,kl", "--log", "kl"]
    run_command(["report", *words])
    page, png, pdf, curves, scores = (tmp_path / line for line in capsys.readouterr().out.splitlines())
    assert "&lt;b&gt;wide" in page.read_text()
    assert png.read_bytes().startswith(b"\x89PNG")
    assert pdf.read_bytes().startswith(b"%PDF")
    assert read_csv(curves)[0]["mean"] == "-0.5"
    for file in (curves, scores):
        assert {row["label"] for row in read_csv(file)} == {"'" + labels["a"], labels["b"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": ("rewrd",)}, "Did you mean reward"),
        ({"rows": ("reward",), "log": ("kl",)}, "Add it to --rows"),
        ({"columns": ("lr",)}, "Did you mean optim.lr"),
        ({"colours": ("seed",)}, "cannot be split by seed"),
        ({"smooth": 0}, "at least 1"),
    ],
)
def test_bad_options_name_the_fix(make_run, options, message):
    with pytest.raises(InputError, match=message):
        study_of(make_run("a"), **options)


def test_error_bars_do_not_hide_each_other(make_run, tmp_path):
    for name in ("grpo", "opmd", "reinforce"):
        make_run(f"s/{name}", algorithm=name)
    study = study_of(tmp_path / "s", rows=("accuracy",))
    [axes] = figures.draw(study.curves, study.pools, study.log).axes
    last_bars = [bars.get_segments()[-1] for bars in axes.collections]
    places = {bar[0, 0] for bar in last_bars}
    assert len(places) == 3 and all(2.9 < place < axes.get_xlim()[1] for place in places)
    assert all(bar[:, 1].tolist() == [0.4, 0.6] for bar in last_bars)


def test_bad_paths_and_targets(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        write_report([tmp_path], tmp_path / "r.html")
    with pytest.raises(InputError, match=r"must end in \.html"):
        write_report([tmp_path], tmp_path / "r.png")
    with pytest.raises(InputError, match="--target"):
        Goal.parse("high")


@pytest.mark.parametrize("name", ["r.html", "r.png"])
def test_a_report_never_replaces_a_folder(make_run, tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=f"Cannot write .*{name}"):
        write_report([make_run("a")], tmp_path / "r.html")
    assert (tmp_path / name / "notes.txt").read_text() == "mine"


def test_a_newer_sweep_is_not_called_damaged(grid):
    (grid / "sweep.json").write_text('{"format_version": 2, "runs": []}')
    with pytest.raises(InputError, match="newer offbeat"):
        study_of(grid)


def test_a_run_with_no_steps_still_gets_a_report(make_run):
    assert "No step has finished" in write_run_report(Run(make_run("a", [], status="failed"))).read_text()


def test_a_long_run_has_a_small_report_with_its_earlier_warnings(make_run):
    text = "word " * 1000 + "the end \ud800"
    rows = [
        {"format_version": 1, "group": n // 10, "prompt": "p", "completion": text, "reward": n % 2}
        for n in range(100)
    ]
    files = {f"rollouts/{step:06}.jsonl": [row | {"step": step} for row in rows] for step in range(30)}
    files["answers/test/000000.jsonl"] = [
        rows[0] | {"problem": n, "row": {"id": n}, "extra": {"why": chr(0x4E00 + n)}} for n in range(2000)
    ]
    folder = make_run(
        "a", [0.5] * 30, metrics=lambda step: {"truncated_fraction": float(step < 3)}, files=files
    )
    before = set(folder.iterdir())
    page = write_run_report(Run(folder)).read_text()
    assert set(folder.iterdir()) - before == {folder / "report.html"}
    assert len(page) < 2_000_000
    assert all(part in page for part in ("the end", "Step 29", "Raise rollout.max_tokens", "gone since"))
    assert "60 of 2000 problems" in page and "1,988 other reasons" in page


def test_reporting_does_not_import_torch(make_run, tmp_path):
    code = "import sys, offbeat.report.report as r; r.write_report(sys.argv[1:], 'r.html')\n"
    code += "print('torch' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, make_run("a")], cwd=tmp_path).strip() == b"False"
    )


@pytest.mark.parametrize(("figure", "panels"), [("A", 8), ("B", 2), ("C", 4), ("D", 1), ("E", 2)])
def test_the_manuals_command_for_each_figure(make_run, tmp_path, monkeypatch, pytestconfig, figure, panels):
    manual = (pytestconfig.rootpath / "docs" / "comparing.md").read_text()
    (command,) = re.findall(rf"^\| {figure} \|.*`offbeat (report .*)`", manual, re.MULTILINE)
    columns = {"A": [{}, {"schedule": {"offline": True}}], "E": [{}, {"model": "org/larger"}]}.get(
        figure, [{}]
    )
    for index, (column, name, seed) in enumerate(itertools.product(columns, ("grpo", "red-weight"), (0, 1))):
        evals = [{"version": v, "eval/math500/accuracy": 0.4 + v / 100 + seed / 50} for v in (0, 3)]
        others = {"clip_fraction": 0.1, "entropy": 1.0 + seed, "response_length": 90.0}
        make_run(
            f"SWEEP/{index}",
            metrics=lambda _, m=others: m,
            files={"evals.jsonl": evals},
            algorithm=name,
            seed=seed,
            **column,
        )
    monkeypatch.chdir(tmp_path)
    run_command(command.split())
    rows = read_csv(tmp_path / f"{figure.lower()}.csv")
    assert len({(row["metric"], row["column"]) for row in rows}) == panels
    assert {row["label"] for row in rows} == {"grpo", "red-weight"}


def test_each_rewards_mean_is_drawn_whatever_its_name(make_run):
    means = {"eval/test/reward/accuracy": 0.25, "eval/test/reward/starts_low": 0.75}
    folder = make_run("run", files={"evals.jsonl": [{"version": 0, "eval/test/accuracy": 0.5} | means]})
    study = analyse(find_runs([folder]), Options())
    assert {key: study.curves[key][study.pools[0]].mean[0] for key in means} == means
    assert study.score_metrics == ["eval/test/accuracy", "reward"]
