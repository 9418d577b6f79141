"""The `offbeat` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import logging
import os
import sys

from offbeat.cli.parsing import run_command
from offbeat.errors import InputError, RunError
from offbeat.progress import printable


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the live display swaps stderr to keep its place on the screen.
        print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr)


def main() -> None:
    log = logging.getLogger("offbeat")
    log.handlers, log.propagate = [_ToStderr()], False
    log.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        run_command(sys.argv[1:])
    except KeyboardInterrupt as interrupt:
        print(printable(str(interrupt)) or "Stopped.", file=sys.stderr)
        sys.exit(130)
    except (InputError, RunError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    sys.exit(0)
