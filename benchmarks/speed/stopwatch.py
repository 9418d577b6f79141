"""Times ordinary training, with its default metrics and its run folder."""

import contextlib
import dataclasses
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.speed.case import Case, Result, peak_gib
from offbeat.runs import Run


class Measured(Exception):
    """This ends the run before it saves its weights, on which no side is timed."""


class Stopwatch:
    """A stopwatch times each step from outside the loop, so that writing its logs counts too."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.steps: list[dict[str, Any]] = []

    def start(self, *_: Any) -> None:
        self.started = time.perf_counter()

    def lap(self, metrics: dict[str, Any]) -> None:
        step = {"seconds": time.perf_counter() - self.started}
        step |= {part: metrics[f"seconds/{part}"] for part in ("sampling", "reward", "learning")}
        self.steps.append(step | {"tokens": metrics["tokens"], "signal": metrics["signal_fraction"]})
        if len(self.steps) == self.case.steps:
            self.ended_at = time.time()
            raise Measured
        self.start()

    def run(self, launch: Callable[..., Any], progress: Any) -> Result:
        """Train with a `progress` that calls `start` and `lap`."""
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "run")
            with contextlib.suppress(Measured):
                launch(dataclasses.replace(self.case.config(), output=str(output)), progress)
            result = {"steps": self.steps, "peak_gib": peak_gib(), "ended_at": self.ended_at}
            ends: defaultdict[tuple[int, int], int] = defaultdict(int)
            for row in Run(output).rollouts():
                group = row["step"], row["group"]
                ends[group] = max(ends[group], len(row["token_ids"]))
        for index, step in enumerate(self.steps):
            step["group_ends"] = sorted(length for (at, _), length in ends.items() if at == index)
        return result


def loader(load: Callable[..., Any], full_length: bool) -> Callable[..., Any]:
    """Wrap a function that loads a model, so that under `full_length` the model has no end tokens."""

    def load_for_case(*arguments: Any, **options: Any) -> Any:
        model = load(*arguments, **options)
        if full_length:
            model.end_tokens = frozenset()
        return model

    return load_for_case
