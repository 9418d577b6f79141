"""Copies a run's metrics to experiment trackers. The run folder stays the record."""

import contextlib
import logging
import os
import re
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from offbeat.config import Config, flatten, to_plain
from offbeat.errors import InputError
from offbeat.runs.files import write_file
from offbeat.runs.stored_config import stored_form

log = logging.getLogger("offbeat")


class _Tracker(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...
    def close(self) -> None: ...


class Trackers:
    """Opens every tracker in `config.log.trackers`. A resumed run gives the step that it starts from."""

    def __init__(self, config: Config, folder: Path, start_step: int = 0) -> None:
        self._open: dict[str, _Tracker] = {}
        if "wandb" in config.log.trackers:  # first, since it can refuse and would leave the other open
            self._open["wandb"] = _WeightsAndBiases(config, folder)
        kinds: dict[str, Callable[[Config, Path], _Tracker]] = {"mlflow": _Mlflow, "trackio": _Trackio}
        for name, kind in kinds.items():
            try:
                self._open |= {name: kind(config, folder)} if name in config.log.trackers else {}
            except Exception as error:  # each has many kinds, from its store and the network
                self.close()
                raise InputError(
                    f"log.trackers: {name} did not start ({error}). Fix that, or remove it."
                ) from error
        if "tensorboard" in config.log.trackers:
            self._open["tensorboard"] = _TensorBoard(folder, start_step)

    def log(self, step: int, values: dict[str, float]) -> None:
        numbers = {
            key: float(value)
            for key, value in values.items()
            if isinstance(value, int | float) and key not in ("step", "version")
        }
        for name, tracker in list(self._open.items()):
            try:
                tracker.log(step, numbers)
            except Exception as error:  # a dashboard is not worth a run
                log.warning("Logging to %s failed (%s). Training goes on without it.", name, error)
                self._close(name)

    def close(self) -> None:
        for name in list(self._open):
            self._close(name)

    def _close(self, name: str) -> None:
        try:
            self._open.pop(name).close()
        except Exception as error:
            log.warning("Closing %s failed (%s). metrics.jsonl is complete.", name, error)


class _TensorBoard:
    def __init__(self, folder: Path, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=start_step)

    def log(self, step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, config: Config, folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or even offline mode calls home
        import wandb

        # The console, the command line and git's diff can all hold secrets, and would land in the folder.
        settings = wandb.Settings(
            console="off", disable_git=True, save_code=False, x_disable_meta=True, symlink=False, quiet=True
        )
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "offbeat"),
                name=os.environ.get("WANDB_NAME", folder.name),
                id=_lasting_id(folder / "wandb" / "run_id.txt"),
                resume="allow",
                reinit="create_new",
                dir=str(folder),
                config=to_plain(config),
                settings=settings,
            )
        except wandb.Error as error:
            raise InputError(
                f"log.trackers: Weights & Biases did not start ({error}). "
                "Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        # W&B drops rows whose own step goes back, as it does after a resume, so ours is a plain column.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"step": step})

    def close(self) -> None:
        self._run.finish()


class _Mlflow:
    def __init__(self, config: Config, folder: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._client, file = mlflow.MlflowClient(), folder / "mlflow" / "run_id.txt"
        if not file.is_file():
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "offbeat")
            found = self._client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else self._client.create_experiment(name)
            run_id = self._client.create_run(experiment, run_name=folder.name).info.run_id
            settings = flatten(stored_form(config))
            parameters = [
                mlflow.entities.Param(_mlflow_name(key), str(value)[:500]) for key, value in settings.items()
            ]
            self._client.log_batch(run_id, params=parameters)
            write_file(file, run_id)
        self._id, self._metric = file.read_text(), mlflow.entities.Metric
        self._client.update_run(self._id, status="RUNNING")

    def log(self, step: int, values: dict[str, float]) -> None:
        now = int(1000 * time.time())
        self._client.log_batch(
            self._id, [self._metric(_mlflow_name(key), value, now, step) for key, value in values.items()]
        )

    def close(self) -> None:
        self._client.set_terminated(self._id)


def _mlflow_name(key: str) -> str:
    """MLflow takes few signs in a name: "eval/a/pass@2" becomes "eval/a/pass_at_2"."""
    return re.sub(r"[^\w/. -]", "_", key.replace("@", "_at_"))


class _Trackio:
    def __init__(self, config: Config, folder: Path) -> None:
        import trackio

        name = f"{folder.name}-{_lasting_id(folder / 'trackio' / 'run_id.txt')[:6]}"
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for results
            project = os.environ.get("TRACKIO_PROJECT", "offbeat")
            self._run = trackio.init(project, name, config=stored_form(config), resume="allow", embed=False)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def close(self) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            self._run.finish()


def _lasting_id(file: Path) -> str:
    """Return a random id that a resumed run finds again."""
    if not file.is_file() or not file.read_text():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(uuid.uuid4().hex[:12])
    return file.read_text()
