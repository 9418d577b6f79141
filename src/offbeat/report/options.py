"""These classes hold the options of `offbeat report`."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from offbeat.errors import InputError


@dataclass(frozen=True)
class Goal:
    """A goal is a level of a metric. The report gives the steps and seconds that runs took to reach it."""

    metric: str
    level: float

    @classmethod
    def parse(cls, text: str) -> "Goal":
        """Parses `--target`, where `0.8` is a reward and `accuracy=0.8` names its metric."""
        metric, _, number = text.rpartition("=")
        with contextlib.suppress(ValueError):
            if math.isfinite(level := float(number)):
                return cls(metric or "reward", level)
        raise InputError(f"--target is {text!r}, but must be a reward such as 0.8, or accuracy=0.8.")


@dataclass(frozen=True)
class Options:
    """These options shape a report. Any that is empty or None is chosen from the runs."""

    rows: Sequence[str] = ()  # metrics
    columns: Sequence[str] = ()  # config keys, or ("none",)
    colours: Sequence[str] = ()  # config keys
    log: Sequence[str] = ()  # metrics
    smooth: int | None = None  # steps
    target: Goal | None = None

    def __post_init__(self) -> None:
        if self.smooth is not None and self.smooth < 1:
            raise InputError(f"--smooth is {self.smooth}, but must be at least 1, which is no smoothing.")
