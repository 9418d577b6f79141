"""This module keeps what users' code does to the process away from the trainer, and undoes it after a job.

A change such as `os.chdir` is undone when their code returns and made again when it is next called.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from offbeat.usercode.clock import TICK_SECONDS, every

# Each has a getter, a setter, and the value with which torch starts.
_TORCH_SETTINGS: dict[str, tuple[str, str, Callable[[Any], Any]]] = {
    "grad": ("is_grad_enabled", "set_grad_enabled", lambda _: True),
    "dtype": ("get_default_dtype", "set_default_dtype", lambda torch: torch.float32),
    "device": ("get_default_device", "set_default_device", lambda torch: torch.device("cpu")),
    "matmul": ("get_float32_matmul_precision", "set_float32_matmul_precision", lambda _: "highest"),
    "exact": ("are_deterministic_algorithms_enabled", "use_deterministic_algorithms", lambda _: False),
    "threads": ("get_num_threads", "set_num_threads", lambda torch: torch.get_num_threads()),
}
_SHARED = ("dtype", "matmul", "exact")  # a change to one of these on any thread holds for all

job_state: dict[Any, Any] = {}  # what users' code has changed, or has been seen to do, in this job
_jobs: list[object] = []  # those under way, since a callback may start one
_after: dict[Callable[[], object], None] = {}


@contextlib.contextmanager
def restoring_process() -> Iterator[None]:
    """Puts the folder, torch's settings and the signal handlers back after a job."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}
    if not _jobs:
        job_state.clear()
    _jobs.append(key := object())
    try:
        with contextlib.ExitStack() as stack, _restoring_torch():
            stack.callback(_go_to, _go_to(None))
            yield
    finally:
        _jobs.remove(key)
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
        while _after and not _jobs:
            _after.popitem()[0]()
        if not _jobs:
            job_state.clear()


def after_job(undo: Callable[[], object]) -> None:
    """Has `undo` called once no job is under way any more."""
    _after[undo] = None


@contextlib.contextmanager
def users_code(watched: bool = True) -> Iterator[None]:
    """Runs users' code on this thread, and then restores the folder, torch's settings and the output streams.

    It must not be `watched` beside a learner, whose own passing changes to torch would be taken for the user's.
    """
    streams = contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr)
    with users_folder(), _restoring_torch() as changes, streams[0], streams[1]:
        is_untouched = torch_watch()  # a function may also change a setting and put it back
        stop = every(TICK_SECONDS, lambda: not (watched and is_untouched()))
        try:
            _write_torch(job_state.get("torch", {}))
            job_state["torch"] = changes
            yield
        finally:
            stop()


def torch_watch() -> Callable[[], bool]:
    """Returns a test that users' code has never been seen to change torch in a way that another thread feels."""
    ours = _read_torch(*_SHARED)

    def is_untouched() -> bool:
        if (ours and _read_torch(*_SHARED) != ours) or job_state.get("torch", {}).keys() & {*ours, "threads"}:
            job_state["changes torch"] = True
        return "changes torch" not in job_state

    return is_untouched


@contextlib.contextmanager
def users_folder() -> Iterator[None]:
    """Goes to the folder in which users' code last was, and comes back afterwards."""
    ours = _go_to(None)
    entered = _go_to(job_state.get("folder"))
    try:
        yield
    finally:
        if (left := _go_to(None)) != entered:
            job_state["folder"] = left
        _go_to(ours)


def _go_to(folder: Path | None) -> Path | None:
    with contextlib.suppress(OSError):  # a folder may have been deleted
        if folder:
            os.chdir(folder)
        return Path.cwd()
    return None


@contextlib.contextmanager
def _restoring_torch() -> Iterator[dict[str, Any]]:
    """Restores torch's settings, and then holds those that had changed in the dict that it gave."""
    ours, changes = _read_torch(), dict[str, Any]()
    try:
        yield changes
    finally:
        if torch := sys.modules.get("torch"):  # the user's file may have been the first to import it
            ours = ours or {name: default(torch) for name, (*_, default) in _TORCH_SETTINGS.items()}
            changes |= {name: value for name, value in _read_torch().items() if value != ours.get(name)}
            _write_torch(ours)


def _read_torch(*names: str) -> dict[str, Any]:
    found = {}
    for name in (names or _TORCH_SETTINGS) if "torch" in sys.modules else ():
        with contextlib.suppress(RuntimeError):  # for a precision that was set for one backend alone
            found[name] = getattr(sys.modules["torch"], _TORCH_SETTINGS[name][0])()
    return found


def _write_torch(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if _read_torch(name) != {name: value}:
            getattr(sys.modules["torch"], _TORCH_SETTINGS[name][1])(value)
