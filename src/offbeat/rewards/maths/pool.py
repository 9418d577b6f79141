"""This module runs the comparisons that need sympy in processes that start on first use and serve any thread.

They are plain subprocesses: multiprocessing would import the user's script again, or fork torch's threads.
"""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import IO, NamedTuple

from offbeat.errors import RunError

CPU_SECONDS = 1.5  # per answer; the worker enforces it
PATIENCE_SECONDS = 120.0  # for a worker that does not start, or is stopped
READY = "ready"


class Verdict(NamedTuple):
    right: bool
    note: str | None = None  # why the answer could not be graded, and so counts as wrong


class WorkerPool:
    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._lock = threading.Lock()

    def compare(self, answers: Sequence[str], gold: str) -> Verdict:
        try:
            return self._ask(answers, gold)
        except RunError:  # something killed the worker while it was idle; a second failure is real
            return self._ask(answers, gold)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().stop()

    def _ask(self, answers: Sequence[str], gold: str) -> Verdict:
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        worker = idle or _Worker()
        try:
            verdict = worker.ask(answers, gold)
        except BaseException:  # Ctrl-C too: the reply that is still due would answer the next question
            worker.stop()
            raise
        with self._lock:
            self._idle.append(worker)
        return verdict


class _Worker:
    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "offbeat.rewards.maths.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            # A fixed hash seed, because sympy's choices depend on the order of sets.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONHASHSEED": "0"},
            start_new_session=True,  # Ctrl-C is for the trainer, which may want to finish its step
        )
        self._ready = False
        self.stop = weakref.finalize(self, _stop, self._process, self._errors, os.getpid())

    def ask(self, answers: Sequence[str], gold: str) -> Verdict:
        assert self._process.stdin is not None
        if not self._ready:
            self._ready = json.loads(self._read_line()) == READY
        with contextlib.suppress(BrokenPipeError):  # reading then says why
            self._process.stdin.write(json.dumps([answers, gold]).encode() + b"\n")
            self._process.stdin.flush()
        return Verdict(*json.loads(self._read_line()))

    def _read_line(self) -> bytes:
        assert self._process.stdout is not None
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            line = self._process.stdout.readline() if selector.select(PATIENCE_SECONDS) else b""
        if not line:
            self._errors.seek(0)
            cause = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"The math grader's process does not answer. {cause}".strip())
        return line


def _stop(process: subprocess.Popen[bytes], errors: IO[bytes], owner: int) -> None:
    if os.getpid() != owner:  # a fork of the trainer is exiting, and the trainer still needs its worker
        return
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()
    try:
        process.wait(0.5)  # left to end by itself, the worker also reaps its child
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
    with process, errors:
        process.wait()
