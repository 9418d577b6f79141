"""These helpers read and write files so that each is whole or absent, even after a power cut."""

import contextlib
import ctypes
import hashlib
import json
import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from offbeat.errors import InputError


def to_json(value: Any) -> str:
    """Returns one line of strict JSON, in which a number that is not finite becomes null."""
    try:
        return json.dumps(value, allow_nan=False, default=str)
    except (ValueError, TypeError):
        return json.dumps(_json_safe(value), default=str)


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flush(path: Path) -> None:
    """Forces a file, or a folder's list of names, onto the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _exchanged(one: Path, other: Path) -> bool:
    """Swaps two paths in one step, and tells whether the file system could."""
    first, second, here, swap = os.fsencode(one), os.fsencode(other), -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    libc = ctypes.CDLL(None) if sys.platform != "win32" else None
    if linux := getattr(libc, "renameat2", None):
        return linux(here, first, here, second, swap) == 0
    macos = getattr(libc, "renamex_np", None)
    return macos is not None and macos(first, second, swap) == 0


def _swap_folders(new: Path, path: Path) -> None:
    """Puts `new` at `path`, and the old folder at `new`. NFS and Windows need three steps; see `recover`."""
    if not _exchanged(new, path):
        remove(old := path.with_name(f".{path.name}.old"))
        try:
            path.rename(old)
            new.rename(path)
            old.rename(new)
        finally:
            recover(path)


def recover(path: Path) -> None:
    """Brings back a folder that had been moved aside for its successor when the process was killed."""
    if not path.exists() and (old := path.with_name(f".{path.name}.old")).is_dir():
        old.rename(path)


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a hidden path at which to write a file or folder, which becomes `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    remove(partial)
    try:
        partial.touch()  # to learn what the umask allows, since asking for it would disturb other threads
        mode = partial.stat().st_mode
        partial.unlink()
        yield partial
        for written in [*partial.rglob("*"), partial]:
            if written.is_file() and written.stat().st_mode != mode:  # safetensors writes 0600
                with contextlib.suppress(OSError):  # some file systems have no modes
                    written.chmod(mode)
            if durable:
                flush(written)
        if path.is_dir() and partial.is_dir():  # a file never takes a folder's place
            _swap_folders(partial, path)
        else:
            partial.replace(path)
        if durable:
            flush(path.parent)
    finally:
        remove(partial)


def write_file(path: Path, content: str | bytes, durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        # A completion can hold half of a surrogate pair, which UTF-8 refuses.
        partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


def write_lines(path: Path, rows: Iterable[Any], durable: bool = False) -> None:
    with replacing(path, durable) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(to_json(row) + "\n" for row in rows)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the rows of a JSONL file, except a last line that was cut short or is still being written."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict):
                yield row
            elif line.endswith(b"\n") or re.search(rb'.\{"(step|version)": \d', line):  # a later line follows
                raise InputError(f"{path} line {number} is damaged. Restore or delete that line.")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
