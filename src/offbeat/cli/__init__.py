"""This package is the `offbeat` command. Each command imports what it needs late, so that `--help` is instant."""

import contextlib
import logging
import os
import sys
from typing import Any

from offbeat.cli.parsing import run_command
from offbeat.console.signals import Stop
from offbeat.console.text import Outlet, printable
from offbeat.errors import InputError, RunError


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the live display swaps stderr to keep its place on the screen.
        print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr)


def main() -> None:
    log = logging.getLogger("offbeat")
    log.handlers, log.propagate = [_ToStderr()], False
    log.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    out: Any = Outlet(sys.stdout)
    err: Any = Outlet(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            sys.exit(_exit_status())
        finally:
            with contextlib.suppress(OSError):  # a full disk is reported by Python's own last flush
                out.flush()


def _exit_status() -> int:
    try:
        with Stop().on_signals(at_once=True):
            run_command(sys.argv[1:])
    except KeyboardInterrupt as interrupt:
        print(printable(str(interrupt)) or "Stopped.", file=sys.stderr)
        return 130
    except (InputError, RunError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0
