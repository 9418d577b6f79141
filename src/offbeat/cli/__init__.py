"""The `offbeat` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import logging
import os
import sys
from collections.abc import Callable

import typer

from offbeat.cli import commands, demo, studies
from offbeat.errors import InputError, RunError
from offbeat.progress import printable

app = typer.Typer(
    help="Improve a language model by reinforcement learning on tasks whose answers can be checked.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "train": commands.train,
    "resume": commands.resume,
    "check": commands.check,
    "eval": commands.evaluate,
    "grade": commands.grade,
    "sample": commands.sample,
    "sweep": studies.sweep,
    "report": studies.report,
    "export": commands.export,
}
for name, command in _COMMANDS.items():
    app.command(name)(commands.explaining_interrupts(command))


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
        app(prog_name="offbeat")
    except (InputError, RunError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
