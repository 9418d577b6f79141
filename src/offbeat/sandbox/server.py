"""This module is the program that forks a confined process for each job, and ends those that pass a limit.

A fork takes a millisecond where a new Python takes twenty. The server passes on a job's files without reading
them, so no process inherits anything of another's job.
"""

import contextlib
import gc
import json
import os
import selectors
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from offbeat.sandbox import jobs
from offbeat.sandbox.confinement import MAX_FILE_BYTES, MAX_OPEN_FILES, Confinement

MAX_THREADS = 64
MAX_WRITTEN_BYTES = 64 << 20
WAITING = 3  # a job may last this many times its limit, which counts only the CPU's time
_TICK = 0.02  # seconds between looks at the running jobs


@dataclass
class Child:
    pid: int
    pidfd: int  # it becomes readable when the process ends
    status: socket.socket  # the client hears on it how the job ended, and closes it to end the job
    scratch: Path
    seconds: float
    ticks: int = 0  # unlike the clock, these stand still while the machine is suspended
    limit: str | None = None  # the one that it was killed for

    def passed_limit(self) -> str | None:
        stat = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        cpu_seconds, threads = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK"), int(stat[17])
        if cpu_seconds > self.seconds or self.ticks * _TICK > WAITING * self.seconds:
            return f"it took longer than {self.seconds:g} s"
        if threads > MAX_THREADS:
            return f"it started more than {MAX_THREADS} threads"
        try:
            io = dict(line.split(": ") for line in Path(f"/proc/{self.pid}/io").read_text().splitlines())
        except (PermissionError, ProcessLookupError):
            return "its main thread ended"
        if max(int(io["wchar"]), int(io["write_bytes"])) > MAX_WRITTEN_BYTES:
            return f"it wrote more than {MAX_WRITTEN_BYTES >> 20} MiB"
        return None

    def finish(self, wait_status: int) -> None:
        """Removes the scratch folder of a process that has ended, and tells the client how it ended."""
        code = os.waitstatus_to_exitcode(wait_status)
        limits = {
            -signal.SIGKILL: self.limit,
            -signal.SIGXFSZ: f"it wrote more than {MAX_FILE_BYTES >> 20} MiB",
        }
        try:
            self.scratch.rmdir()
        except OSError:  # unlike shutil, these manage folders of any depth and mode
            subprocess.run(["chmod", "-Rf", "u+rwx", self.scratch])
            subprocess.run(["rm", "-rf", self.scratch])
        with self.status, contextlib.suppress(OSError):
            self.status.send(json.dumps({"exit_code": code, "limit": limits.get(code)}).encode())


class Server:
    def __init__(self, temporary: str) -> None:
        """The client's socket is standard input, and scratch folders go under `temporary`."""
        self.control, self.temporary = socket.socket(fileno=os.dup(0)), temporary
        self.confinement = Confinement()
        self.children: dict[int, Child] = {}
        self.events = selectors.DefaultSelector()

    def serve(self) -> None:
        """Starts each job that the client sends, until the client closes its socket or dies."""
        self.events.register(self.control, selectors.EVENT_READ)
        gc.freeze()  # a collection in a child would copy every page
        next_tick = 0.0
        try:
            while True:
                for key, _ in self.events.select(_TICK if self.children else None):
                    if key.fileobj is not self.control:
                        self._end(key.data)
                    elif not self._start():
                        return
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK
                    self._watch()
        finally:
            for pid in list(self.children):
                self._end(pid)

    def _start(self) -> bool:
        message, fds, _, _ = socket.recv_fds(self.control, 1 << 16, 8)
        if not message:
            return False
        request, (status, *files) = json.loads(message), fds
        scratch = tempfile.mkdtemp(prefix="offbeat-sandbox-", dir=self.temporary)
        if (pid := os.fork()) == 0:
            self._run(request, files, scratch)
        for fd in files:
            os.close(fd)
        child = Child(
            pid, os.pidfd_open(pid), socket.socket(fileno=status), Path(scratch), request["seconds"]
        )
        self.children[pid] = child
        for source in (child.pidfd, child.status):
            self.events.register(source, selectors.EVENT_READ, pid)
        return True

    def _run(self, request: dict[str, Any], files: list[int], scratch: str) -> NoReturn:
        code = 1
        try:
            for number, fd in enumerate(files):  # the server's own files hold these numbers, so none is lost
                os.dup2(fd, number)
            os.chdir(scratch)
            os.environ.update(HOME=scratch, TMPDIR=scratch)
            os.closerange(len(files), max(map(int, os.listdir("/proc/self/fd"))) + 1)  # noqa: PTH208
            self.confinement.enter(request["readable"], scratch, request["memory"])
            os.closerange(len(files), MAX_OPEN_FILES)  # Landlock's rules were a file too
            code = jobs.run()
        except BaseException as error:
            os.write(2, f"{type(error).__name__}: {error}".encode(errors="replace"))
        finally:
            os._exit(code)

    def _watch(self) -> None:
        for child in self.children.values():
            child.ticks += 1
            child.limit = child.limit or child.passed_limit()
            if child.limit:
                os.kill(child.pid, signal.SIGKILL)

    def _end(self, pid: int) -> None:
        if child := self.children.pop(pid, None):
            self.events.unregister(child.pidfd)
            self.events.unregister(child.status)
            os.close(child.pidfd)
            os.kill(child.pid, signal.SIGKILL)
            child.finish(os.waitpid(child.pid, 0)[1])
