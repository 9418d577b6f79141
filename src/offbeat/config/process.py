"""This module keeps what a user's code does to the process, such as `os.chdir`, away from the trainer.

A change is undone when the user's code returns and made again when it is next called, so that code still finds it.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# Each has a getter, a setter, and the value with which torch starts.
_TORCH_SETTINGS: dict[str, tuple[str, str, Callable[[Any], Any]]] = {
    "grad": ("is_grad_enabled", "set_grad_enabled", lambda _: True),
    "dtype": ("get_default_dtype", "set_default_dtype", lambda torch: torch.float32),
    "device": ("get_default_device", "set_default_device", lambda torch: torch.device("cpu")),
    "matmul": ("get_float32_matmul_precision", "set_float32_matmul_precision", lambda _: "highest"),
    "exact": ("are_deterministic_algorithms_enabled", "use_deterministic_algorithms", lambda _: False),
    "threads": ("get_num_threads", "set_num_threads", lambda torch: torch.get_num_threads()),
}

_theirs: dict[str, Any] = {}  # what the user's code has changed in this job


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """Runs a user's code on this thread, and then restores the folder, torch's settings and the output streams."""
    has_alarms = hasattr(signal, "alarm") and not signal.getitimer(signal.ITIMER_REAL)[0]
    streams = contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr)
    with users_folder(), _users_torch(), streams[0], streams[1]:
        try:
            yield
        finally:
            if has_alarms:
                signal.alarm(0)  # code that raised may have left its own running


@contextlib.contextmanager
def users_folder() -> Iterator[None]:
    """Goes to the folder in which the user's code last was, and comes back afterwards."""
    ours = _folder()
    _go_to(_theirs.get("folder"))
    entered = _folder()
    try:
        yield
    finally:
        if (left := _folder()) != entered:
            _theirs["folder"] = left
        _go_to(ours)


def forget_changes() -> None:
    _theirs.clear()


def _folder() -> str | None:
    try:
        return str(Path.cwd())
    except OSError:  # it was deleted
        return None


def _go_to(folder: str | None) -> None:
    if folder is not None:
        with contextlib.suppress(OSError):
            os.chdir(folder)


@contextlib.contextmanager
def _users_torch() -> Iterator[None]:
    ours = _read_torch()
    _write_torch(_theirs.get("torch", {}))
    try:
        yield
    finally:
        if torch := sys.modules.get("torch"):  # the user's file may have been the first to import it
            ours = ours or {name: default(torch) for name, (*_, default) in _TORCH_SETTINGS.items()}
            _theirs["torch"] = {name: value for name, value in _read_torch().items() if value != ours[name]}
            _write_torch(ours)


def _read_torch() -> dict[str, Any]:
    torch = sys.modules.get("torch")
    return {name: getattr(torch, read)() for name, (read, *_) in _TORCH_SETTINGS.items()} if torch else {}


def _write_torch(values: dict[str, Any]) -> None:
    for name, now in _read_torch().items():
        if values.get(name, now) != now:
            getattr(sys.modules["torch"], _TORCH_SETTINGS[name][1])(values[name])
