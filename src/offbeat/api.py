"""The Python interface."""

import os
from collections.abc import Mapping
from typing import Any

from offbeat import inference, launch
from offbeat.config import Config, load_config
from offbeat.progress import Progress
from offbeat.runs import Run
from offbeat.studies.report import write_run_report


def train(config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Train a model. `config` is a `Config`, a dict or a YAML file, and `settings` go on top of it.

    >>> run = train(model="HuggingFaceTB/SmolLM2-135M-Instruct", data={"train": "arithmetic"}, steps=2)
    """
    run = launch.start(load_config(config, settings))
    write_run_report(run)
    return run


def resume(run: Run | str | os.PathLike[str], **settings: Any) -> Run:
    """Carry on from a run's last good checkpoint. `steps=N` extends it. Pass Python rewards again."""
    run = launch.resume(run.path if isinstance(run, Run) else run, settings)
    write_run_report(run)
    return run


def evaluate(model_or_run: Run | str | os.PathLike[str], **settings: Any) -> dict[str, float]:
    """The `eval/<set>/…` metrics of a hub model, a model folder or a run. Answers are saved under `output`."""
    progress = Progress()
    metrics, folder = inference.evaluate(model_or_run, settings, progress)
    progress.say(f"The answers are in {folder}")
    return metrics
