"""Start a run, or take one up again. Heavy libraries load only once the input has passed its checks."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offbeat.config import Config, flatten, load_config
from offbeat.errors import InputError
from offbeat.extras import check_installed
from offbeat.jobs.inputs import read_inputs
from offbeat.progress import Progress
from offbeat.rewards import Scorer
from offbeat.rollouts import check_trainable
from offbeat.runs import Run
from offbeat.runs.run import read_record
from offbeat.runs.stored_config import copy_method_files, rows_in_memory, stored_form, write_config
from offbeat.runs.writer import RunWriter, creating, locked, refuse_existing, unused_folder
from offbeat.tasks import write_rows

log = logging.getLogger("offbeat")

# What a resume may change: its length, where things are, and how the work fits the machine.
_MAY_CHANGE = (
    *("steps", "model", "reward", "data.train", "data.eval", "data.rollouts", "checkpoint", "log.trackers"),
    *("device", "cluster", "speed", "rollout.engine", "rollout.cache_gib"),
    *("optim.micro_batch_tokens", "optim.gradient_checkpointing"),
)


def start(config: Config, progress: Progress | None = None) -> Run:
    folder = Path(config.output).expanduser() if config.output else unused_folder(Path("runs"))
    config = dataclasses.replace(config, output=str(folder))
    refuse_existing(folder)
    check_trainable(config)
    check_installed(config)
    with Scorer(config.reward, config.correct_at, config.steps) as scorer:
        inputs = read_inputs(config, scorer)
        if not inputs.eval:
            log.warning(
                "There is no eval set. Add data.eval=FILE, or data.holdout=0.1 to set some problems aside."
            )
        from offbeat.jobs.assembly import Assembly

        with Assembly(config, inputs, scorer, progress or Progress()) as parts:
            _create(folder, config, inputs.data_hash, parts.workers.hardware)
            with locked(folder):
                parts.train(Run(folder), checkpoint=None)
    return Run(folder)


def _create(folder: Path, config: Config, data_hash: str, hardware: dict[str, Any]) -> None:
    with creating(folder, data_hash, hardware) as draft:
        write_config(config, draft)
        copy_method_files(config, draft)
        for file, rows in rows_in_memory(config):
            write_rows(rows, draft / file)


def resume(
    path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, progress: Progress | None = None
) -> Run:
    run = Run(path)
    with locked(run.path):
        before = run.config
        config = load_config(before, overrides or {})
        _refuse_changes(before, config)
        if run.status == "finished" and config.steps == before.steps:
            log.warning("%s is finished. To extend it, add steps=N with N above %d.", run.path, config.steps)
            return run
        check_installed(config)
        with Scorer(config.reward, config.correct_at, config.steps) as scorer:
            inputs = read_inputs(config, scorer)
            if inputs.data_hash != read_record(run.path)["data_hash"]:
                raise InputError(
                    f"The data has changed since {run.path} began. Restore the files that its config.yaml "
                    f"names, or start a new run with model={run.path / 'model'}."
                )
            checkpoint = _checkpoint_to_resume(run, config)
            from offbeat.jobs.assembly import Assembly

            with Assembly(config, inputs, scorer, progress or Progress()) as parts:
                _record_changes(run, before, config, checkpoint)
                parts.train(run, checkpoint)
    return run


def _refuse_changes(before: Config, after: Config) -> None:
    old, new = flatten(stored_form(before)), flatten(stored_form(after))
    for key in sorted(old.keys() | new.keys()):
        if old.get(key) != new.get(key) and not any(f"{key}.".startswith(f"{free}.") for free in _MAY_CHANGE):
            raise InputError(f"A resume cannot change {key}. It may change: {', '.join(_MAY_CHANGE)}.")


def _checkpoint_to_resume(run: Run, config: Config) -> int | None:
    from offbeat.runs.checkpoints import Checkpoints

    checkpoint = Checkpoints(run.path).newest_good()
    if checkpoint is None and run.status == "finished":
        raise InputError(
            f"{run.path} has no good checkpoint left to extend. Start a new run from its model/."
        )
    if checkpoint is None:
        log.warning("%s has no good checkpoint, so it starts again from step 0.", run.path)
    elif config.steps < checkpoint:
        raise InputError(
            f"steps is {config.steps}, but {run.path} has done {checkpoint}. It counts from the start."
        )
    return checkpoint


def _record_changes(run: Run, before: Config, config: Config, checkpoint: int | None) -> None:
    extensions = read_record(run.path)["extensions"]
    if config.steps != before.steps:
        extensions.append(
            {"at_version": checkpoint or 0, "from_steps": before.steps, "to_steps": config.steps}
        )
    # The status first: killed between the two writes, the run must not look finished at its new length.
    RunWriter(run.path).update(status="running", extensions=extensions)
    write_config(config, run.path)
