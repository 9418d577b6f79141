"""Starts a run, or takes one up again. Heavy libraries load only once the input has passed its checks."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offbeat.chat.exporting import needs_adapted_template
from offbeat.config import Config, load_config
from offbeat.config.unused import check_unused
from offbeat.data import write_rows
from offbeat.errors import InputError
from offbeat.runs import Run
from offbeat.runs.code import code_hashes, code_history
from offbeat.runs.files import read_lines
from offbeat.runs.run import read_metrics, read_record
from offbeat.runs.stored_config import copy_method_files, rows_in_memory, write_config
from offbeat.runs.writer import RunWriter, creating, locked, refuse_existing, unused_folder
from offbeat.trainer import fingerprint
from offbeat.trainer.listeners import Listener
from offbeat.trainer.progress import Progress
from offbeat.trainer.setup import set_up

log = logging.getLogger("offbeat")


def with_new_output(config: Config) -> Config:
    """Return the config with the folder that a new run would take, which must be free."""
    folder = Path(config.output).expanduser() if config.output else unused_folder(Path("runs"))
    refuse_existing(folder)
    return dataclasses.replace(config, output=str(folder))


def start(config: Config, progress: Progress | None = None, listeners: Sequence[Listener] = ()) -> Run:
    config = with_new_output(config)
    folder = Path(str(config.output))
    for warning in check_unused(config):
        log.warning(warning)
    code = code_hashes(config)  # now, since a file may be edited while the model loads
    with set_up(config) as setup, contextlib.ExitStack() as held:
        config = setup.config
        if not setup.inputs.eval:
            fix = "data.eval=FILE, or data.holdout=0.1 to set some problems aside"
            log.warning(
                "There is no eval set. Add %s.", "eval.limit=50" if config.makes_own_problems else fix
            )
        from offbeat.trainer.lifecycle import train

        def create(hardware: dict[str, Any]) -> Run:
            record = fingerprint.describe(config) | {"rewards": fingerprint.reward_history([], config, 0)}
            record["code"] = code_history([], code, 0)
            problems = [*setup.inputs.data.train, *(group.problem for group in setup.inputs.recorded)]
            record["adapted_template"] = needs_adapted_template(
                setup.inputs.renderer.tokenizer, config, problems
            )
            with creating(folder, hardware, data_hash=setup.inputs.data_hash, **record) as draft:
                write_config(config, draft)
                copy_method_files(config, draft)
                for file, rows in rows_in_memory(config):
                    write_rows(rows, draft / file)
            held.enter_context(locked(folder))
            return Run(folder)

        train(setup, create, None, progress or Progress(), listeners)
    return Run(folder)


def resume(
    path: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    listeners: Sequence[Listener] = (),
) -> Run:
    run = Run(path)
    with locked(run.path):
        before, config = fingerprint.last_config(run), load_config(run.config, overrides or {})
        fingerprint.refuse_other_settings(run, before, config)
        if run.status == "finished" and not _extends(run, before, config, overrides or {}):
            log.warning(
                "%s is finished. To extend it, add steps=N with N above %d.", run.path, len(run.metrics)
            )
            return run
        code = code_hashes(config)
        with set_up(config) as setup:
            config = setup.config
            if setup.inputs.data_hash != read_record(run.path)["data_hash"]:
                raise InputError(
                    f"The data has changed since {run.path} began. Restore the files that its config.yaml "
                    f"names, or start a new run with model={run.path / 'model'}."
                )
            record = fingerprint.verified(run, before, config)
            checkpoint = _checkpoint_to_resume(run, config)
            _report_lost_lines(run, checkpoint or 0)
            from offbeat.policy.starting import as_checkpointed
            from offbeat.runs.checkpoints import Checkpoints
            from offbeat.trainer.lifecycle import train

            def reopen(hardware: dict[str, Any]) -> Run:
                # A hub model may have been downloaded only now.
                known = (
                    fingerprint.verified(run, before, config) if None in record["sha256"].values() else record
                )
                _record_changes(
                    run, before, config, checkpoint, known | {"speed_path": hardware["path"]}, code
                )
                return run

            folder = None if checkpoint is None else Checkpoints(run.path).path(checkpoint)
            fitted = dataclasses.replace(setup, config=as_checkpointed(config, folder))
            train(fitted, reopen, checkpoint, progress or Progress(), listeners)
    return run


def _extends(run: Run, before: Config, config: Config, overrides: Mapping[str, Any]) -> bool:
    """Tell whether a resume asks for more of a finished run, which may have finished before its last step."""
    asks_again = "steps" in overrides or config.eval.patience != before.eval.patience
    return (
        config.steps != before.steps
        or config.epochs not in (None, before.epochs)
        or (asks_again and len(run.metrics) < config.steps)
    )


def _report_lost_lines(run: Run, steps_done: int) -> None:
    """Warn of damaged logs now, since a resume writes them afresh."""
    read_metrics(run.path, steps_done)
    evals = run.path / "evals.jsonl"
    if evals.exists() and len(lines := evals.read_bytes().splitlines()) > len(list(read_lines(evals))):
        log.warning("%s line %d was cut short, and is left out.", evals, len(lines))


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


def _record_changes(
    run: Run,
    before: Config,
    config: Config,
    checkpoint: int | None,
    record: dict[str, Any],
    code: dict[str, str],
) -> None:
    from offbeat.runs.checkpoints import Checkpoints

    stored = read_record(run.path)
    # The batches that wait in the checkpoint are scored already.
    scored = (
        list(Checkpoints(run.path).path(checkpoint).glob("queue/*.jsonl")) if checkpoint is not None else []
    )
    history = stored.get("rewards") or fingerprint.reward_history([], before, 0, hashed=False)
    first_new = (checkpoint or 0) + len(scored)
    rewards = fingerprint.reward_history(history, config, first_new)
    record["code"] = code_history(stored.get("code", []), code, first_new)
    # A machine that lacks a model's files must not erase their hashes.
    record["sha256"] = {
        key: now or stored.get("sha256", {}).get(key) for key, now in record["sha256"].items()
    }
    extensions = stored["extensions"]
    if config.steps != before.steps:
        extensions.append(
            {"at_version": checkpoint or 0, "from_steps": before.steps, "to_steps": config.steps}
        )
    # The status first: killed between the two writes, the run must not look finished at its new length.
    RunWriter(run.path).update(status="running", extensions=extensions, rewards=rewards, **record)
    write_config(config, run.path)
