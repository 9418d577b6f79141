"""This module creates and writes run folders, which one process at a time may hold."""

import contextlib
import importlib.metadata
import json
import os
import platform
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from offbeat.errors import InputError
from offbeat.runs import picture_files
from offbeat.runs.files import flush, read_lines, remove, replacing, to_json, write_file, write_lines
from offbeat.runs.run import FORMAT_VERSION, is_run, read_record, step_file

STARTING_MODEL = "starting-model"  # a model passed from Python is written here before its run exists


def unused_folder(parent: Path, prefix: str = "") -> Path:
    stem = prefix + time.strftime("%Y%m%d-%H%M%S")
    names = (parent / (f"{stem}-{n}" if n else stem) for n in range(10**6))
    return next(path for path in names if not path.exists())


def refuse_existing(folder: Path) -> None:
    if is_run(folder):
        raise InputError(
            f"{folder} already holds a run. Use `offbeat resume {folder}`, or choose another output."
        )
    if folder.exists() and (not folder.is_dir() or any(x.name != STARTING_MODEL for x in folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Choose another output.")
    parent = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot create {folder}: {parent} is not a folder you can write to.")


@contextlib.contextmanager
def creating(folder: Path, hardware: dict[str, Any], **fields: Any) -> Iterator[Path]:
    """Yields the folder for a new run's first files. A kill leaves either no run, or one that can be resumed."""
    refuse_existing(folder)
    with contextlib.nullcontext(folder) if folder.exists() else replacing(folder) as draft:
        draft.mkdir(exist_ok=True)
        yield draft
        packages = ("offbeat", "torch", "transformers", "peft", "math-verify")
        record = {
            "format_version": FORMAT_VERSION,
            "status": "running",
            "speed_path": hardware["path"],
            "packages": {"python": platform.python_version()} | {name: _version(name) for name in packages},
            "hardware": {"machine": platform.machine(), "system": platform.system()} | hardware,
            "extensions": [],
        }
        _write_record(draft, record | fields)
        if draft != folder:
            refuse_existing(folder)  # another process may have been quicker


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    write_file(folder / "run.json", json.dumps(record, indent=2) + "\n")


def locked(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """Locks a run folder until the returned context ends, or until this process dies in any way."""
    try:
        return filelock.FileLock(folder / ".lock", blocking=False).acquire()
    except filelock.Timeout:
        raise InputError(f"Another process is training {folder}. Stop it first, or let it finish.") from None


class RunWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unflushed: set[Path] = set()

    def update(self, **fields: Any) -> None:
        _write_record(self.folder, read_record(self.folder) | fields)

    def record_step(self, metrics: dict[str, Any], logs: Mapping[str, Iterable[dict[str, Any]]]) -> None:
        """Writes a step's metrics, and each of its logs into the folder of that name."""
        for name, rows in logs.items():
            self._write(step_file(self.folder / name, metrics["step"]), rows)
        self._append("metrics.jsonl", metrics)

    def record_eval(
        self, version: int, metrics: dict[str, Any], answers: dict[str, list[dict[str, Any]]]
    ) -> None:
        for name, rows in answers.items():
            self._write(step_file(self.folder / "answers" / name, version), rows)
        self._append("evals.jsonl", {"version": version} | metrics)

    def _write(self, path: Path, rows: Iterable[dict[str, Any]]) -> None:
        write_lines(path, picture_files.with_paths(rows, path, self.folder / picture_files.FOLDER))
        self._unflushed |= {path, path.parent}

    def _append(self, name: str, row: dict[str, Any]) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(to_json(row) + "\n")
        self._unflushed.add(self.folder / name)

    def flush(self) -> None:
        """Forces the logs onto the disk. It is called before a checkpoint, so that they are never behind it."""
        while self._unflushed:
            flush(self._unflushed.pop())

    def rewind(self, version: int) -> None:
        """Deletes what was logged after this version of the weights, since the run is about to log it again."""
        for name, key, end in (("metrics.jsonl", "step", version), ("evals.jsonl", "version", version + 1)):
            rows = [row for row in read_lines(self.folder / name) if row[key] < end]
            write_lines(self.folder / name, rows, durable=True)
        for pattern, end in (("rollouts", version), ("lessons", version), ("answers/*", version + 1)):
            for file in self.folder.glob(f"{pattern}/[0-9]*.jsonl"):
                if file.stem.isdigit() and int(file.stem) >= end:
                    file.unlink()
        for partial in list(self.folder.rglob(".*.partial")):
            remove(partial)
