"""This module starts the sandbox's server, and runs jobs through it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from offbeat.errors import InputError, RunError

# Only the server sees where offbeat lies, since that may be a folder of the user's.
_SERVER = """
import json, os, sys
source, sys.path[:], temporary = json.loads(sys.argv.pop())
sys.path.append(source)
from offbeat.sandbox.server import Server
sys.path.pop()
os.environ.pop("LD_LIBRARY_PATH", None)
Server(temporary).serve()
"""
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # so that the order of a set, and with it a verdict, is the same every time
    "LC_ALL": "C.UTF-8",
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
}


@dataclass(frozen=True)
class Ending:
    """An ending is all that a process leaves behind. Only `exit_code` and `limit` are beyond its control."""

    exit_code: int  # negative for a signal
    limit: str | None  # such as "it took longer than 5 s"
    stdout: str
    stderr: str
    result: str  # what the job returned, as JSON

    @property
    def failure(self) -> str | None:
        """This says why the process did not end well, if it did not."""
        if self.exit_code == 0:
            return None
        if self.exit_code < 0:
            return self.limit or f"it was ended by signal {-self.exit_code}"
        return self.stderr.strip().rpartition("\n")[2][:300] or f"it exited with status {self.exit_code}"


@dataclass(frozen=True)
class Process:
    """A process is a job that has been started. Its streams are files in memory, so nobody waits on a pipe."""

    status: socket.socket
    files: Sequence[IO[bytes]]  # standard output, standard error and the result

    def wait(self) -> Ending:
        if not (message := self.status.recv(1 << 12)):
            raise RunError("The sandbox's server has stopped, perhaps for lack of memory.")
        texts = [os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0) for file in self.files]
        stdout, stderr, result = (text.decode(errors="replace") for text in texts)
        return Ending(**json.loads(message), stdout=stdout, stderr=stderr, result=result)

    def stop(self) -> Ending:
        self.status.shutdown(socket.SHUT_WR)
        return self.wait()


class Sandbox:
    """A sandbox runs each job in a fresh, confined process. Several threads may use it at once.

    A job names a function in `jobs.py` and its arguments. It may use `seconds` of CPU time, and `memory` GiB.
    """

    def __init__(self, needed_by: str, seconds: float, memory: float) -> None:
        """Starts the server and tries it, so that a machine which cannot confine code is refused at once."""
        self.seconds, self.memory = seconds, memory
        if sys.platform != "linux":
            raise _refusal(needed_by, "it works only on Linux. Use a Linux machine or virtual machine")
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        settings = json.dumps([str(Path(__file__).parents[2]), _import_paths(), tempfile.gettempdir()])
        linker = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        with theirs, _memory_file() as errors:
            server = subprocess.Popen(
                [sys.executable, "-BPS", "-c", _SERVER, settings],
                stdin=theirs.fileno(),
                stdout=errors,
                stderr=errors,
                cwd="/",
                env=_ENVIRONMENT | linker,
                start_new_session=True,  # Ctrl-C is for offbeat, which may want to finish its step
            )
            theirs.close()  # or else a server that dies would leave its jobs waiting
            self.close = weakref.finalize(self, _stop, server, self._control)
            try:
                with self.start({"kind": "script", "code": ""}, seconds=10) as process:
                    failure = process.wait().failure
            except (RunError, OSError):
                self.close()
                errors.seek(0)
                failure = errors.read().decode(errors="replace").strip().rpartition("\n")[2] or "it stopped"
        if failure:
            self.close()
            raise _refusal(needed_by, _with_fix(failure))

    def run(self, job: dict[str, Any], stdin: str = "") -> Ending:
        with self.start(job, stdin) as process:
            return process.wait()

    @contextlib.contextmanager
    def start(
        self,
        job: dict[str, Any],
        stdin: str = "",
        readable: Sequence[Path] = (),
        peer: socket.socket | None = None,
        seconds: float | None = None,
    ) -> Iterator[Process]:
        """Starts a job, which is killed on leaving. It takes over `peer`, through which it reaches another job."""
        with contextlib.ExitStack() as held:
            texts = (stdin, "", "", "", json.dumps(job))
            files = [held.enter_context(_memory_file(text)) for text in texts]
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            held.enter_context(ours)
            request = {
                "seconds": seconds or self.seconds,
                "memory": int(self.memory * (1 << 30)),
                "readable": list(map(str, readable)),
            }
            with theirs, peer or contextlib.nullcontext():
                fds = [one.fileno() for one in (theirs, *files, peer) if one]
                try:
                    socket.send_fds(self._control, [json.dumps(request).encode()], fds)
                except OSError as error:
                    raise RunError(f"The sandbox's server takes no more jobs: {error.strerror}.") from None
            yield Process(ours, files[1:4])


def default_workers() -> int:
    """Says how many jobs run at a time: one for each core, up to 16, since each may take its whole memory."""
    return min(len(os.sched_getaffinity(0)), 16)


def _memory_file(text: str = "") -> IO[bytes]:
    file = os.fdopen(os.memfd_create("offbeat-sandbox"), "w+b")
    file.write(text.encode(errors="replace"))
    file.seek(0)
    return file


def _import_paths() -> list[str]:
    """Lists the standard library and installed packages, without the user's folders that `sys.path` also holds."""
    standard = Path(sysconfig.get_path("stdlib"))
    return [
        str(path)
        for path in (Path(entry).absolute() for entry in sys.path)
        if path == standard or path.name in ("lib-dynload", "site-packages", "dist-packages")
    ]


def _stop(server: subprocess.Popen[bytes], control: socket.socket) -> None:
    with control, contextlib.suppress(OSError):
        control.shutdown(socket.SHUT_RDWR)  # closing is not enough if a fork of ours holds a copy
    server.wait()


def _with_fix(failure: str) -> str:
    if "libseccomp" in failure:
        return "libseccomp is missing. Install it, as with: apt install libseccomp2"
    if "ModuleNotFoundError" in failure:
        return f"{failure}. Run: pip install landlock pyseccomp"
    if "MemoryError" in failure:
        return "Python does not fit into its memory. Raise reward.memory"
    return (
        f"{failure.rstrip('.')}. It needs Linux 5.13 or newer with seccomp, and with landlock in the kernel's "
        "lsm= list. In a container it needs Docker 23 or newer, and not gVisor"
    )


def _refusal(needed_by: str, why: str) -> InputError:
    return InputError(f"{needed_by} needs the sandbox, which cannot be set up here: {why}.")
