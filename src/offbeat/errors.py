"""Defines the failures that reach users as a message instead of a traceback."""

import importlib.util
import traceback
from pathlib import Path


def describe_error(error: BaseException) -> str:
    """Say in a line what a user's code raised, and where: "KeyError: 'a' (mine.py:7)"."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error)[:300]} ({Path(frame.filename).name}:{frame.lineno})"


def require(why: str, package: str, extra: str) -> None:
    spec = importlib.util.find_spec(package)
    # A folder of logs called `wandb` in the working directory is found too, but has no origin.
    if spec is None or spec.origin is None:
        raise InputError(f"{why} is not installed. Run: pip install 'offbeat[{extra}]'")


class InputError(ValueError):
    """The input is bad. The message names the file, row or key, and the fix. The command exits with 2."""


class RunError(RuntimeError):
    """A run cannot go on, for a cause that the message explains. The command exits with 1."""


class LearnerLost(RunError):
    """One of a cluster's learners failed. If it ran out of memory, `micro_batch_tokens` is the size to try next."""

    def __init__(self, message: str, micro_batch_tokens: int | None = None) -> None:
        super().__init__(message)
        self.micro_batch_tokens = micro_batch_tokens


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run, and its state is saved. The command exits with 130."""
