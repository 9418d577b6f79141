"""However a run is stopped, resuming gives the unbroken run."""

import errno
import hashlib
import json
import multiprocessing
import os
import shutil
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from runs_support import assert_same_run, kill_runs, train, train_or_resume
from safetensors.torch import load_file, save_file

import offbeat
from offbeat.commands.export import export
from offbeat.errors import InputError, Interrupted, RunError
from offbeat.inference.runner import ModelRunner
from offbeat.runs import files, writer
from offbeat.runs.run import is_run
from offbeat.runs.writing import Writing
from offbeat.trainer import launch
from offbeat.trainer.progress import Progress

KINDS = {
    "on-policy": {},
    "auto, by signal and centred": {
        "schedule": {"sync_interval": "auto"},
        "data.order": "signal",
        "rollout": {"prompts": 6, "group_size": 2, "max_tokens": 8},
        "algorithm": "trl-async",
    },
    "interval and reuse, with MEL": {
        "schedule": {"sync_interval": 4, "reuse": 2},
        "mel": {"max_tokens": 5, "control": True},
    },
    "max_staleness": {"schedule": {"max_staleness": 2}},
    "offset, with LoRA": {"schedule": {"sync_offset": 2}, "lora": {"rank": 2}},
    "offline, with KL": {"schedule": {"offline": True}, "algorithm": {"name": "red-drop", "kl_coef": 0.1}},
    "interval and offset, refilled": {
        "schedule": {"sync_interval": 2, "sync_offset": 1},
        "algorithm": "dapo",
    },
}


@pytest.fixture
def settings(settings):
    settings["data"]["holdout"] = 0.2
    return settings | {"steps": 6, "checkpoint": {"every": 2}, "eval": {"every": 3, "samples": 2}}


@pytest.fixture(scope="module")
def processes():
    """Children forked from one that has the libraries loaded, so that each starts in a moment."""
    return multiprocessing.get_context("forkserver")


class SignalAfter(Progress):
    def __init__(self, steps, number=signal.SIGINT):
        super().__init__()
        self.after, self.number = steps, number

    def on_step(self, metrics):
        if metrics["step"] + 1 == self.after:
            os.kill(os.getpid(), self.number)


def stopped(settings, steps, number=signal.SIGINT, **changes):
    with pytest.raises(Interrupted, match=f"carries on from step {steps}"):
        train(settings, SignalAfter(steps, number), **changes)
    return offbeat.Run(settings["output"])


def unbroken(settings, **changes):
    return train(settings, **changes, output=settings["output"] + "-unbroken")


@pytest.fixture(scope="module")
def killer(processes):
    """A process for `kill_runs`. This one takes a single thread meanwhile too, so that both round alike."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with ProcessPoolExecutor(1, processes) as pool:
        yield pool
    torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", KINDS)
def test_four_random_kills_for_each_kind_of_run(settings, killer, tmp_path, kind):
    settings |= KINDS[kind]
    folders = [str(tmp_path / f"broken-{kill}") for kill in range(4)]
    assert killer.submit(kill_runs, settings, folders, kind).result() == [-signal.SIGKILL] * 4
    whole = offbeat.Run(settings["output"])
    assert "mel" not in settings or any(lesson["verdict"] == "kept" for lesson in whole.lessons())
    for folder in folders:
        assert_same_run(launch.resume(folder) if is_run(folder) else train(settings, output=folder), whole)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_prefix_that_an_evaluation_cached_makes_a_resume_differ(settings, tmp_path, monkeypatch, dtype):
    """The unbroken run evaluates just before step 2 samples, and the extended one has done so already."""
    passes, forward = [], ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda *given: passes.append(len(given[1].ids)) or forward(*given)
    )
    settings["data"]["template"] = "a long preamble that all share. " * 3 + "{question}"
    settings |= {"model": tiny.save(tmp_path / "wide", hidden_size=256), "dtype": dtype, "eval": {"every": 2}}
    whole = unbroken(settings, steps=3)
    expected, run = list(passes), train(settings, steps=2)
    assert_same_run(launch.resume(run.path, {"steps": 3}), whole)
    assert [size for size in passes[len(expected) :] if size > 96] == [size for size in expected if size > 96]


@pytest.mark.usefixtures("fakes")
def test_a_checkpoint_cut_short_is_never_used(settings):
    run = stopped(settings, 3, schedule={"sync_interval": 4})
    partial = run.path / "checkpoints" / ".step-000003.partial"
    (run.path / "checkpoints" / "step-000003").rename(partial)
    (partial / "optimiser.safetensors").write_bytes(b"half")
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    assert_same_run(launch.resume(run.path), unbroken(settings, schedule={"sync_interval": 4}))
    assert not partial.exists()


@pytest.mark.parametrize(("steps", "number"), [(2, signal.SIGINT), (3, signal.SIGTERM)])
@pytest.mark.usefixtures("fakes")
def test_a_signal_saves_the_weights_and_the_queue(settings, steps, number):
    run = stopped(settings, steps, number, schedule={"sync_interval": 4})
    assert run.status == "interrupted"
    assert len(list(run.path.glob(f"checkpoints/step-{steps:06d}/queue/*"))) == 4 - steps
    assert_same_run(offbeat.resume(run), unbroken(settings, schedule={"sync_interval": 4}))


@pytest.mark.parametrize(
    "file", ["weights.safetensors", "optimiser.safetensors", "checkpoint.json", "queue/000003.jsonl"]
)
@pytest.mark.usefixtures("fakes")
def test_a_damaged_checkpoint_falls_back(settings, caplog, file):
    run = stopped(settings, 3, schedule={"sync_interval": 4})
    damaged = run.path / "checkpoints" / "step-000003" / file
    content = bytearray(damaged.read_bytes())
    content[-20] ^= 1
    damaged.unlink()
    damaged.write_bytes(content)
    assert_same_run(launch.resume(run.path), unbroken(settings, schedule={"sync_interval": 4}))
    assert "step-000003 is damaged" in caplog.text


@pytest.mark.usefixtures("fakes")
def test_a_full_disk_keeps_the_last_good_checkpoint(settings, monkeypatch, caplog):
    def fill_up(function, name):
        def write(*arguments, **options):
            if any(name in str(argument) for argument in arguments if isinstance(argument, Path)):
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments, **options)

        return write

    with monkeypatch.context() as full:
        full.setattr(Writing, "_write_file", fill_up(Writing._write_file, "000004.partial/optimiser"))
        full.setattr(writer, "write_lines", fill_up(writer.write_lines, "rollouts/000005"))
        with pytest.raises(RunError, match=r"No space left.*carries on from step 2"):
            train(settings)
    assert "the last good state is step 2" in caplog.text
    assert [path.name for path in Path(settings["output"], "checkpoints").iterdir()] == ["step-000002"]
    assert_same_run(launch.resume(settings["output"]), unbroken(settings))


@pytest.mark.parametrize("impatient", [False, True])
@pytest.mark.usefixtures("fakes")
def test_training_goes_on_while_a_checkpoint_is_written(settings, monkeypatch, impatient):
    """The disk stalls from step 2 until the run is stopped at step 3, by one Ctrl-C or by two."""
    gate, write, abandon = threading.Event(), Writing._write_file, Writing.abandon
    folder, settings = Path(settings["output"], "checkpoints"), settings | {"schedule": {"sync_interval": 4}}
    monkeypatch.setattr(Writing, "_write_file", lambda *given: gate.wait(60) and write(*given))
    monkeypatch.setattr(Writing, "abandon", lambda self: abandon(self) or gate.set())

    class Stops(Progress):
        def on_step(self, metrics):
            if metrics["step"] == 2:
                assert [path.name for path in folder.iterdir()] == [".step-000002.partial"]
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT) if impatient else gate.set()

    with pytest.raises(KeyboardInterrupt):
        train(settings, Stops())
    assert sorted(path.name for path in folder.iterdir()) == ["step-000002", "step-000003"] * (not impatient)
    shutil.rmtree(folder / "step-000003", ignore_errors=True)
    assert_same_run(launch.resume(settings["output"]), unbroken(settings))


@pytest.mark.usefixtures("fakes")
def test_a_second_process_is_refused(settings, processes):
    run = stopped(settings, 2)
    with (
        writer.locked(run.path),
        ProcessPoolExecutor(1, processes) as pool,
        pytest.raises(InputError, match="Another process"),
    ):
        pool.submit(train_or_resume, settings).result()


@pytest.mark.usefixtures("fakes")
def test_changed_data_or_method_is_refused_and_nothing_is_lost(settings):
    run = stopped(settings, 2)
    with pytest.raises(InputError, match=r"cannot change optim\.lr"):
        offbeat.resume(run, optim={"lr": 1.0})
    with pytest.raises(InputError, match="has done 2"):
        offbeat.resume(run, steps=1)
    data = Path(settings["data"]["train"])
    data.write_text(data.read_text().replace("what is 3", "what is 4"))
    with pytest.raises(InputError, match="data has changed"):
        offbeat.resume(run)
    assert (run.status, len(run.metrics)) == ("interrupted", 2)


@pytest.mark.parametrize(
    ("schedule", "versions"),
    [({}, [0, 1, 2, 3, 4, 5]), ({"sync_interval": 4}, [0, 0, 0, 3, 4, 4]), ({"offline": True}, [0] * 6)],
)
def test_extending_a_finished_run(settings, schedule, versions):
    run = offbeat.resume(train(settings, steps=3, schedule=schedule), steps=6)
    assert [next(run.rollouts(step))["version"] for step in range(6)] == versions
    assert json.loads((run.path / "run.json").read_text())["extensions"] == [
        {"at_version": 3, "from_steps": 3, "to_steps": 6}
    ]
    if not schedule:
        assert_same_run(run, unbroken(settings))
    if schedule.get("offline"):
        row = next(run.rollouts(5))
        expected = tiny.reference_logprobs(tiny.model(), row["prompt_ids"], row["token_ids"]).tolist()
        assert row["logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("fakes")
def test_a_finished_run_without_checkpoints_keeps_its_logs(settings):
    run = train(settings)
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(InputError, match="no good checkpoint"):
        offbeat.resume(run, steps=9)
    assert len(offbeat.resume(run).metrics) == 6


def record(run):
    return json.loads((run.path / "run.json").read_text())


def as_the_first_release_stored_it(run):
    new = ("config", "sha256", "rewards", "speed_path")
    (run.path / "run.json").write_text(json.dumps({k: v for k, v in record(run).items() if k not in new}))


def nudge(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"][0] += 0.01
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.usefixtures("fakes")
def test_another_model_is_refused_and_a_moved_one_is_not(settings, tmp_path, old):
    first, other = (shutil.copytree(settings["model"], tmp_path / name) for name in ("first", "other"))
    nudge(other)
    run = stopped(settings, 2, model=str(first))
    if old:
        as_the_first_release_stored_it(run)
    with pytest.raises(InputError, match=r"other is not the model .* model\.safetensors differs"):
        launch.resume(run.path, {"model": str(other)})
    moved = first.rename(tmp_path / "moved")
    assert_same_run(launch.resume(run.path, {"model": str(moved)}), unbroken(settings))
    nudge(moved)
    with pytest.raises(InputError, match="moved is not the model"):
        launch.resume(run.path, {"steps": 7})


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("name", ["band.py", "prompts.yaml"])
@pytest.mark.usefixtures("fakes")
def test_an_edited_method_is_refused_until_it_is_restored(settings, tmp_path, name, old):
    (tmp_path / "band.py").write_text("def band(ratio, advantage):\n    return ratio < 2\n")
    (tmp_path / "prompts.yaml").write_text("replay: '{lesson} 2 {question}'")
    mel = {"max_tokens": 2, "prompts": str(tmp_path / "prompts.yaml")}
    settings |= {"steps": 2, "mel": mel, "algorithm": {"mask": f"{tmp_path / 'band.py'}:band"}}
    run = stopped(settings, 1)
    if old:
        as_the_first_release_stored_it(run)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace("2", "3"))
    with pytest.raises(InputError, match=f"{name} has changed"):
        launch.resume(run.path)
    shutil.copy(run.path / "method" / name, tmp_path)
    assert launch.resume(run.path).status == "finished"


@pytest.mark.usefixtures("fakes")
def test_config_yaml_may_be_edited_only_as_a_resume_may_change_it(settings):
    run = train(settings, steps=2)
    file = run.path / "config.yaml"
    longer = file.read_text().replace("\nsteps: 2", "\nsteps: 3")
    file.write_text(longer.replace("lr: 0.001", "lr: 0.5"))
    with pytest.raises(InputError, match=r"config\.yaml has been edited.*optim\.lr from 0\.001 to 0\.5"):
        launch.resume(run.path)
    file.write_text(longer)
    assert record(launch.resume(run.path))["extensions"] == [
        {"at_version": 2, "from_steps": 2, "to_steps": 3}
    ]


@pytest.mark.usefixtures("fakes")
def test_an_edited_reward_is_recorded_from_the_first_step_that_it_scores(settings, tmp_path):
    run = stopped(settings, 2, schedule={"sync_interval": 3})
    (tmp_path / "reward.py").write_text(
        "def starts_low(completions, **_):\n    return [7] * len(completions)"
    )
    launch.resume(run.path)
    launch.resume(run.path, {"steps": 7})
    launch.resume(run.path, {"steps": 8, "reward": "exact"})
    assert [row["step"] for row in run.metrics if row["reward"] == 7] == [3, 4, 5, 6]
    history = record(run)["rewards"]
    assert [entry["from_step"] for entry in history] == [0, 3, 7]
    assert (
        history[1]["reward"][0]["sha256"] == hashlib.sha256((tmp_path / "reward.py").read_bytes()).hexdigest()
    )
    assert history[2]["reward"][0]["fn"] == "exact"


def test_speed_path_follows_a_resume(settings):
    run = stopped(settings, 2)
    assert record(run)["speed_path"] == "tuned"
    assert record(launch.resume(run.path, {"speed.path": "plain"}))["speed_path"] == "plain"


@pytest.mark.parametrize("models", [1.5, 3.5])
def test_a_small_disk_goes_to_the_model(settings, monkeypatch, caplog, models):
    """A checkpoint is three times the model, so the larger disk holds either but not both."""
    folder, usage = Path(settings["output"]), shutil.disk_usage(settings["model"])
    room = models * Path(settings["model"], "model.safetensors").stat().st_size

    def free():
        return room - sum(file.stat().st_size for file in folder.rglob("*.safetensors"))

    def flush(path):
        if free() < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free()))
    monkeypatch.setattr(files, "flush", flush)
    run = train(settings)
    assert "The disk is too small" in caplog.text
    assert run.status == "finished"
    assert [str(file.relative_to(folder)) for file in folder.rglob("*.safetensors")] == [
        "model/model.safetensors"
    ]


@pytest.mark.usefixtures("fakes")
def test_lost_log_lines_are_reported(settings, caplog):
    run = stopped(settings, 3)
    file = run.path / "metrics.jsonl"
    a, b, c = file.read_text().splitlines(keepends=True)
    for text in (a + b[:30] + "\n" + c, a + b[:30] + c, a + b[:30] + c.strip(), a + "12\n" + c):
        file.write_text(text)
        with pytest.raises(InputError, match=r"metrics\.jsonl line 2 is damaged"):
            launch.resume(run.path)
        assert (run.status, file.read_text()) == ("interrupted", text)
    file.write_text(a + b + c[:30])
    (run.path / "evals.jsonl").write_text((run.path / "evals.jsonl").read_text()[:20])
    launch.resume(run.path)
    assert "metrics.jsonl has lost lines: the first is that of step 2" in caplog.text
    assert "evals.jsonl line 1 was cut short" in caplog.text


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_every_file_gets_the_umask(settings, tmp_path, lora):
    before = os.umask(0o007)
    try:
        run = train(settings, steps=1, lora=lora)
        export(run, tmp_path / "export")
    finally:
        os.umask(before)
    written = [file for file in (*run.path.rglob("*"), *tmp_path.glob("export/*")) if file.is_file()]
    assert {file.name: oct(file.stat().st_mode) for file in written} == {f.name: "0o100660" for f in written}
