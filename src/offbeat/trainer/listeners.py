"""Listeners hear what the trainer does, and log it or warn of it. None of them holds any of the run's state."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from offbeat.config import Config
from offbeat.runs import Run
from offbeat.runs.health import accuracy_collapse, diagnose
from offbeat.runs.trackers import Trackers
from offbeat.runs.writer import RunWriter
from offbeat.trainer.state import TrainState

log = logging.getLogger("offbeat")

Logs = Mapping[str, Iterable[dict[str, Any]]]  # lines, by the name of their folder


class Listener:
    asks_to_finish = False
    awaits_checkpoints = False  # if none does, training goes on while one is written

    def on_open(self, run: Run) -> None:
        """The run has its folder."""

    def on_start(self, step: int, steps: int) -> None:
        """Training starts or resumes at `step`."""

    def on_activity(self, text: str) -> None:
        """The run is now busy with this."""

    def on_sampled(self, steps: int) -> None:
        """The batches of the run's first `steps` steps have been sampled."""

    def on_logs(self, logs: Logs) -> None:
        """A step has these rollouts and other lines to store, and `on_step` follows."""

    def on_step(self, metrics: dict[str, Any]) -> None:
        """A step has ended."""

    def on_answers(self, version: int, answers: dict[str, list[dict[str, Any]]]) -> None:
        """The evaluation sets have been answered, and `on_eval` follows."""

    def on_eval(self, metrics: dict[str, Any]) -> None:
        """An evaluation has ended, of the weights that `metrics["version"]` names."""

    def on_checkpoint(self, path: Path) -> None:
        """A checkpoint that training waited for has been written."""

    def flush(self) -> None:
        """A checkpoint is about to be written, and logs must not be left behind it."""

    def close(self) -> None:
        """The run has ended, in whatever way."""


class MetricsLogger(Listener):
    """Writes the run folder's logs, and copies the metrics to any trackers."""

    def __init__(self, folder: Path, config: Config, state: TrainState) -> None:
        self.writer, self.trackers = RunWriter(folder), Trackers(config, folder, state.step)
        if state.evaluated:  # a tracker forgets everything from this step on
            self.trackers.log(state.step, state.evals[-1])

    def on_logs(self, logs: Logs) -> None:
        self._logs = logs

    def on_step(self, metrics: dict[str, Any]) -> None:
        self.writer.record_step(metrics, self._logs)
        self.trackers.log(metrics["step"], metrics)

    def on_answers(self, version: int, answers: dict[str, list[dict[str, Any]]]) -> None:
        self._answers = answers

    def on_eval(self, metrics: dict[str, Any]) -> None:
        self.writer.record_eval(metrics["version"], metrics, self._answers)
        self.trackers.log(metrics["version"], metrics)

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.trackers.close()


class HealthMonitor(Listener):
    """Warns once of each kind of trouble that the metrics show."""

    def __init__(self, config: Config, state: TrainState) -> None:
        self.config, self.state = config, state
        self.warned: set[str] = set()

    def on_step(self, metrics: dict[str, Any]) -> None:
        if metrics["skipped"]:
            cause = "the loss" if metrics["loss"] is None else "the gradient"
            log.warning("Step %d: %s is not finite, so the update was skipped.", metrics["step"], cause)
        self._warn(diagnose(self.state.history, self.config))

    def on_eval(self, metrics: dict[str, Any]) -> None:
        if fall := accuracy_collapse(self.state.evals):
            self._warn({fall.kind: fall.message})

    def _warn(self, warnings: dict[str, str]) -> None:
        for kind in sorted(warnings.keys() - self.warned):
            self.warned.add(kind)
            log.warning(warnings[kind])
