"""This module reads a run folder, whether or not the run has finished."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offbeat.config import Config, load_config, read_config
from offbeat.config.fields import shown, suggest
from offbeat.errors import InputError
from offbeat.formats import upgrades
from offbeat.runs.best import best_key, evaluations_without_gain, score_in
from offbeat.runs.files import read_lines

FORMAT_VERSION = 1


def step_file(folder: Path, step: int) -> Path:
    return folder / f"{step:06d}.jsonl"


def is_run(path: str | os.PathLike[str]) -> bool:
    return Path(path, "run.json").is_file()


class Run:
    """A Run reads one run folder. Every property reads the disk afresh."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        # Settings that hold Python functions, which a folder cannot keep.
        self._functions: dict[str, Any] = {}
        self._callbacks: Any = None
        if not is_run(path):
            raise InputError(f"{path} is not a run folder: it has no run.json.")
        version = read_record(self.path).get("format_version")
        if version != FORMAT_VERSION:
            raise InputError(f"{path} has format_version {version}, which needs a newer offbeat.")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def status(self) -> str:
        """The status is running, finished, interrupted or failed. A killed run still says running."""
        return read_record(self.path)["status"]

    @property
    def config(self) -> Config:
        stored = upgrades.config(read_config(self.path / "config.yaml"))
        return load_config(_rebase_paths(stored, str(stored.get("output")), str(self.path.resolve())))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The metrics are a list with one dict per step."""
        return read_metrics(self.path)

    @property
    def evals(self) -> list[dict[str, Any]]:
        """The evaluations are a list with one dict per evaluation."""
        return list(read_lines(self.path / "evals.jsonl"))

    def rollouts(self, step: int | None = None) -> Iterator[dict[str, Any]]:
        """Yields one dict per completion, for one step or for all."""
        return self._by_step("rollouts", step)

    def answers(self, set: str, step: int | str | None = None) -> list[dict[str, Any]]:
        """Lists an evaluation's answers to a set: the newest, the "best", or that after `step` steps."""
        if set not in (sets := answer_steps(self)):
            advice = suggest(set, sets) if sets else "It has not been evaluated."
            raise InputError(f"{self.path} has no answers to the set {shown(set)}. {advice}")
        step = chosen_step(self, step, sets[set], f"answers to {set}")
        return list(read_lines(step_file(self.path / "answers" / set, step)))

    def lessons(self, step: int | None = None) -> Iterator[dict[str, Any]]:
        """Yields one dict per MEL candidate, for one step or for all."""
        return self._by_step("lessons", step)

    def _by_step(self, name: str, step: int | None) -> Iterator[dict[str, Any]]:
        folder = self.path / name
        for file in sorted(folder.glob("[0-9]*.jsonl")) if step is None else [step_file(folder, step)]:
            yield from read_lines(file)


def steps_in(folder: Path) -> list[int]:
    return sorted(int(file.stem) for file in folder.glob("[0-9]*.jsonl") if file.stem.isdigit())


def answer_steps(run: Run) -> dict[str, list[int]]:
    """Lists, for each eval set, the steps whose answers are stored."""
    return {one.name: steps for one in sorted(run.path.glob("answers/*")) if (steps := steps_in(one))}


def best_step(run: Run) -> int | None:
    """Finds the best evaluation under `checkpoint.best`, or else by accuracy, whether or not its weights were kept."""
    evals, key = run.evals, None
    with contextlib.suppress(InputError):  # a run that stopped over a wrong key still has a report
        key = best_key(run.config, evals)
    key = key or next((name for row in evals for name in row if name.endswith("/accuracy")), "")
    scored = [row for row in evals if score_in(row, key) is not None]
    return scored[-1 - evaluations_without_gain(scored, key)]["version"] if scored else None


def chosen_step(run: Run, step: int | str | None, steps: list[int], what: str) -> int:
    """Finds a number, "best" or "last" among the steps that a run has. None is the last."""
    found = steps[-1] if step in (None, "last") else best_step(run) if step == "best" else step
    if str(found) not in map(str, steps):
        known = ", ".join(map(str, steps)) if len(steps) <= 12 else f"{steps[0]}, {steps[1]}, …, {steps[-1]}"
        raise InputError(f"{run.path} has no {what} for the step {shown(step)}. Choose from {known}.")
    return int(str(found))


def read_metrics(folder: Path, steps_done: int = 0) -> list[dict[str, Any]]:
    """Returns every step's metrics, and warns if a step is missing before the last or before `steps_done`."""
    rows = list(read_lines(folder / "metrics.jsonl"))
    steps = {row["step"] for row in rows if type(row.get("step")) is int}
    if missing := [step for step in range(max(steps_done, len(rows))) if step not in steps]:
        logging.getLogger("offbeat").warning(
            "%s has lost lines: the first is that of step %d. Restore the file if you have a copy.",
            folder / "metrics.jsonl",
            missing[0],
        )
    return rows


def adapts_template(run: Run) -> bool:
    """Tells whether a run wrote more than its model's own chat template does. Older runs did so for their tools."""
    if (recorded := read_record(run.path).get("adapted_template")) is not None:
        return recorded
    config = run.config
    return bool(config.tools or config.environment or config.agent)


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads((folder / "run.json").read_bytes()))
        return (
            record | {"config": upgrades.config(dict(record["config"]))} if record.get("config") else record
        )
    except (ValueError, TypeError):
        raise InputError(f"{folder / 'run.json'} is damaged. Restore it from a copy.") from None


def reward_hashes(folder: Path) -> list[tuple[str, str]]:
    """Returns each reward function that a run has trained with, and its code's hash. Older runs record none."""
    history = read_record(folder).get("rewards", [])
    return [(part["fn"], part["sha256"]) for entry in history for part in entry["reward"] if part["sha256"]]


def _rebase_paths(value: Any, old: str, new: str) -> Any:
    """Rewrites paths under the folder `old` to lie under `new`, so that they follow a run that was moved."""
    if isinstance(value, dict):
        return {key: _rebase_paths(item, old, new) for key, item in value.items()}
    if isinstance(value, str) and (value == old or value.startswith(old + os.sep)):
        return new + value.removeprefix(old)
    return value
