"""This module runs a sweep: it skips finished runs, resumes broken ones, and carries on past failures."""

import contextlib
import functools
import gc
import logging
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from offbeat import usercode
from offbeat.config import load_config
from offbeat.config.plugins import split_plugin
from offbeat.config.sources import is_generator
from offbeat.config.unused import check_unused
from offbeat.console.signals import Stop
from offbeat.console.text import Outlet
from offbeat.errors import InputError, RunError
from offbeat.formats import upgrades
from offbeat.inputs.reading import data_hash
from offbeat.report.labels import text_of, write_manifest
from offbeat.report.report import write_report, write_run_report
from offbeat.runs import Run
from offbeat.runs.code import code_hashes, code_versions
from offbeat.runs.files import remove, sha256
from offbeat.runs.run import is_run, read_record, reward_hashes
from offbeat.runs.stored_config import (
    copied_method_hashes,
    differing,
    flat_settings,
    method_copies,
    stored_form,
)
from offbeat.sweeps.grid import Job, Sweep
from offbeat.sweeps.processes import side_by_side
from offbeat.trainer import launch
from offbeat.trainer.progress import Progress

log = logging.getLogger("offbeat")

_OR_START_AFRESH = "give the sweep a new output, or delete that folder to run it again."


@dataclass(frozen=True)
class Outcome:
    report: Path | None  # None when no run got as far as making its folder
    failures: dict[str, str]  # the cause, by folder name


def run_sweep(sweep: Sweep, progress: Progress | None = None, at_once: int = 1) -> Outcome:
    """Trains every unfinished run and writes the report. Ctrl-C or SIGTERM stops it once the current run has saved."""
    if at_once < 1:
        raise InputError(f"--jobs is {at_once}, but must be at least 1.")
    if is_run(sweep.output):
        raise InputError(f"{sweep.output} is a run's folder. Give the sweep another output.")
    started = [job for job in sweep.jobs if is_run(job.folder)]
    for job in started:
        _check_same_config(job)
        _check_same_files(job)
    _check_same_data(started)
    for job in sweep.jobs:
        try:
            if not is_run(job.folder):
                check_unused(job.config)
        except InputError as error:
            raise InputError(f"In the run {job.folder.name}: {error}") from None
    try:
        sweep.output.mkdir(parents=True, exist_ok=True)
        write_manifest(sweep.output, {job.folder.name: job.labels for job in sweep.jobs})
    except OSError as error:
        raise InputError(
            f"Cannot write to {sweep.output}: {error.strerror}. Choose another output."
        ) from None
    failures = {}
    stop = Stop()
    with stop.on_signals(at_once=True):
        headings = [f"Run {n} of {len(sweep.jobs)}, {job.folder.name}" for n, job in enumerate(sweep.jobs, 1)]
        pairs = list(zip(sweep.jobs, headings, strict=True))
        if at_once > 1:
            ended = side_by_side(
                [functools.partial(_run_apart, *pair, sweep.keep_weights) for pair in pairs], at_once
            )
        else:
            ended = enumerate(_run_job(*pair, sweep.keep_weights, progress) for pair in pairs)
        for index, cause in ended:
            if cause:
                failures[sweep.jobs[index].folder.name] = cause
                log.error("%s: failed. %s", headings[index], cause)
            if at_once == 1:
                stop.check()
        stop.check()
        folders = [job.folder for job in sweep.jobs if is_run(job.folder)]
        with Stop().on_signals():
            report = write_report(folders, sweep.output / "report.html")[0] if folders else None
    return Outcome(report, failures)


def _run_job(job: Job, heading: str, keep_weights: bool, progress: Progress | None) -> str | None:
    """Sees a run to its end, and returns the cause if it failed."""
    # It lies beside the run's folder, which a run that fails early does not have.
    traceback_file = job.folder.with_name(f"{job.folder.name}.traceback.txt")
    try:
        with usercode.job():
            _complete_job(job, heading, progress)
        traceback_file.unlink(missing_ok=True)
        for name in () if keep_weights else ("model", "best", "checkpoints"):
            remove(job.folder / name)
    except Exception as error:
        return _save_traceback(traceback_file, error)
    return None


class _NamedProgress(Progress):
    def __init__(self, name: str) -> None:
        self.name = name

    def say(self, line: str) -> None:
        super().say(f"{self.name}: {line}")


def _run_apart(job: Job, heading: str, keep_weights: bool) -> str | None:
    """Does what `_run_job` does in a process of its own, whose lines say which run they are from."""
    sys.stdout, sys.stderr = Outlet(sys.stdout), Outlet(sys.stderr)  # their reader may die with the sweep
    logging.basicConfig(format=f"{job.folder.name.replace('%', '%%')}: %(message)s")
    with contextlib.suppress(KeyboardInterrupt), Stop().on_signals(at_once=True):
        return _run_job(job, heading, keep_weights, _NamedProgress(job.folder.name))
    return "It was stopped."


def _save_traceback(file: Path, error: Exception) -> str:
    """Saves an error's traceback to `file`, and returns the error's message with the file's name."""
    cause = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
    with contextlib.suppress(OSError):  # a full disk may be the cause
        file.write_text("".join(traceback.format_exception(error)), "utf-8", "replace")
        cause += f" (traceback: {file})"
    return cause


def _check_same_config(job: Job) -> None:
    """Refuses a run that was made with other settings, which would pass for the one asked for."""
    stored, asked = flat_settings(Run(job.folder).config), flat_settings(load_config(stored_form(job.config)))
    changes = [
        f"{key} is {text_of(stored.get(key))} there and {text_of(asked.get(key))} now"
        for key in differing([stored, asked])
        if key != "steps" or not job.config.epochs  # from which the run derived it
        if key != "rollout.max_tokens" or job.config.rollout.max_tokens
        if key not in upgrades.CHANGED_DEFAULTS
    ]
    if changes:
        raise InputError(
            f"{job.folder} was run with other settings: {'; '.join(changes[:3])}. "
            "Give the sweep a new output, or delete that folder to run it again."
        )


def _check_same_files(job: Job) -> None:
    """Refuses a run whose method, reward or other code has been edited since it ran."""
    try:
        now = {name: sha256(file) for name, file in method_copies(job.config).items()}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}, which {job.folder} ran with. Restore it.") from None
    edited = differing([copied_method_hashes(job.folder), now])
    if Run(job.folder).metrics:  # a run that failed before its first step loses nothing by taking mended code
        for function, digest in reward_hashes(job.folder):  # all that older runs record
            if (plugin := split_plugin(function)) and plugin[0].is_file() and sha256(plugin[0]) != digest:
                edited.append(str(plugin[0]))
        code = code_hashes(job.config)
        edited += [
            name for name, had in code_versions(job.folder).items() if name in code and had != [code[name]]
        ]
    if edited:
        raise InputError(f"{edited[0]} has changed since {job.folder} ran. Restore it, {_OR_START_AFRESH}")


def _check_same_data(jobs: list[Job]) -> None:
    hashes: dict[str, str] = {}  # most sweeps have one data set, which is then read once
    for job in jobs:
        config = load_config(job.config, {"data.version": Run(job.folder).config.data.version})
        data = config.data
        seeded = data.holdout or any(map(is_generator, (*data.sources.values(), *data.eval.values())))
        key = repr((data, job.config.seed if seeded else None))
        if key not in hashes:
            hashes[key] = data_hash(config)
        if read_record(job.folder)["data_hash"] != hashes[key]:
            raise InputError(
                f"The data has changed since {job.folder} ran. Restore the files that its config.yaml names, "
                + _OR_START_AFRESH
            )


def _complete_job(job: Job, heading: str, progress: Progress | None) -> None:
    status = Run(job.folder).status if is_run(job.folder) else None
    if status != "finished":
        gc.collect()  # the last run's model must leave memory before the next one loads
    if status == "finished":
        log.info("%s: already finished.", heading)
    elif status:
        log.info("%s: resuming.", heading)
        launch.resume(job.folder, progress=progress)
    else:
        log.info("%s: starting.", heading)
        launch.start(job.config, progress=progress)
    if status != "finished" or not (job.folder / "report.html").exists():
        write_run_report(Run(job.folder))
