"""Running a sweep: skip what is finished, resume what is broken, and carry on past what fails."""

import gc
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from offbeat.config import flatten, load_config, to_plain
from offbeat.errors import InputError, RunError
from offbeat.jobs import launch
from offbeat.jobs.inputs import data_hash
from offbeat.progress import Progress
from offbeat.runs import Run
from offbeat.runs.run import is_run, read_record
from offbeat.runs.stored_config import stored_form
from offbeat.studies.grid import Job, Sweep
from offbeat.studies.labels import differing, text_of, write_manifest
from offbeat.studies.report import write_report, write_run_report

log = logging.getLogger("offbeat")


@dataclass(frozen=True)
class Outcome:
    report: Path | None  # None when no run got as far as making its folder
    failures: dict[str, str]  # the cause, by folder name


def run_sweep(sweep: Sweep, progress: Progress | None = None) -> Outcome:
    """Ctrl-C and SIGTERM pass through, once the run in hand has saved itself."""
    if is_run(sweep.output):
        raise InputError(f"{sweep.output} is a run's folder. Give the sweep another output.")
    started = list(filter(_started, sweep.jobs))
    for job in started:
        _check_same_config(job)
    _check_same_data(started)
    try:
        sweep.output.mkdir(parents=True, exist_ok=True)
        write_manifest(sweep.output, {job.folder.name: job.labels for job in sweep.jobs})
    except OSError as error:
        raise InputError(
            f"Cannot write to {sweep.output}: {error.strerror}. Choose another output."
        ) from None
    failures = {}
    for number, job in enumerate(sweep.jobs, 1):
        heading = f"Run {number} of {len(sweep.jobs)}, {job.folder.name}"
        try:
            _finish(job, heading, sweep.keep_weights, progress)
        except Exception as error:
            explained = isinstance(error, InputError | RunError)
            failures[job.folder.name] = str(error) if explained else f"{type(error).__name__}: {error}"
            log.error("%s: failed. %s", heading, failures[job.folder.name], exc_info=not explained)
    folders = [job.folder for job in sweep.jobs if _started(job)]
    return Outcome(write_report(folders, sweep.output / "report.html")[0] if folders else None, failures)


def _started(job: Job) -> bool:
    return is_run(job.folder)


def _check_same_config(job: Job) -> None:
    """Skipping a run that was made with other settings would pass it off as the one asked for."""
    stored, asked = (
        flatten(to_plain(config)) | {"output": None}
        for config in (Run(job.folder).config, load_config(stored_form(job.config)))
    )
    changes = [
        f"{key} is {text_of(stored.get(key))} there and {text_of(asked.get(key))} now"
        for key in differing([stored, asked])
    ]
    if changes:
        raise InputError(
            f"{job.folder} was run with other settings: {'; '.join(changes[:3])}. "
            "Give the sweep a new output, or delete that folder to run it again."
        )


def _check_same_data(jobs: list[Job]) -> None:
    hashes: dict[str, str] = {}  # most sweeps have one data set, which is then read once
    for job in jobs:
        data = job.config.data
        key = repr((data, job.config.seed if data.holdout else None))
        if key not in hashes:
            hashes[key] = data_hash(job.config)
        if read_record(job.folder)["data_hash"] != hashes[key]:
            raise InputError(
                f"The data has changed since {job.folder} ran. Restore the files that its config.yaml names, "
                "give the sweep a new output, or delete that folder to run it again."
            )


def _finish(job: Job, heading: str, keep_weights: bool, progress: Progress | None) -> None:
    finished_before = _started(job) and Run(job.folder).status == "finished"
    if finished_before:
        log.info("%s: already finished.", heading)
    else:
        gc.collect()  # the last run's model must leave memory before the next one loads
        log.info("%s: %s.", heading, "resuming" if _started(job) else "starting")
        if _started(job):
            launch.resume(job.folder, progress=progress)
        else:
            launch.start(job.config, progress=progress)
    if not (finished_before and (job.folder / "report.html").exists()):
        write_run_report(Run(job.folder))
    if not keep_weights:
        for name in ("model", "checkpoints"):
            if (job.folder / name).exists():
                shutil.rmtree(job.folder / name)
