"""Everything that a run does besides learning: log, warn, checkpoint, and end so that it can be resumed."""

import contextlib
import errno
import logging
import math
import shutil
from collections.abc import Iterator
from typing import Any

from safetensors import SafetensorError

from offbeat.config import Config
from offbeat.console.progress import Progress
from offbeat.errors import InputError, Interrupted, LearnerLost, RunError
from offbeat.evals.evaluation import Evaluation
from offbeat.records import Batch
from offbeat.runs import Run
from offbeat.runs.checkpoints import Checkpoints
from offbeat.runs.files import remove, replacing
from offbeat.runs.health import accuracy_collapse, diagnose
from offbeat.runs.queue import BatchQueue
from offbeat.runs.trackers import Trackers
from offbeat.runs.writer import RunWriter
from offbeat.trainer.workers import Workers

log = logging.getLogger("offbeat")

_SKIPS_IN_A_ROW = 3
_SPARE_BYTES = 32 * 2**20  # beside the model's weights, for its tokenizer and the logs


class Journal:
    def __init__(
        self, run: Run, config: Config, workers: Workers, progress: Progress, saved: int | None
    ) -> None:
        """Puts the learner and the folder back to the checkpoint `saved`, or to the start."""
        self.folder, self.config, self.workers, self.progress = run.path, config, workers, progress
        self.writer, self.checkpoints = RunWriter(run.path), Checkpoints(run.path)
        self.tensors = workers.learner.tensors()
        self.saved, self.version = saved, saved or 0
        if saved is not None:
            self.checkpoints.load(saved, self.tensors)
        self.writer.update(status="running")
        self.checkpoints.set_aside_after(saved)
        self.writer.rewind(self.version)
        waiting = None if saved is None else self.checkpoints.path(saved) / "queue"
        self.queue = BatchQueue(run.path / "queue", self.version, waiting)
        self.history, self.evals = run.metrics, run.evals
        self.trackers = Trackers(config, run.path, self.version)
        if self.last_evaluated == self.version:  # a tracker forgets everything from this step on
            self.trackers.log(self.version, self.evals[-1])
        self.warned: set[str] = set()
        sizes = {
            stem: sum(4 * math.prod(tensor.shape) for tensor in named.values())
            for stem, named in self.tensors.items()
        }
        self.model_bytes, self.checkpoint_bytes = sizes["weights"], sum(sizes.values())
        self._warn_of_small_disk()

    def _warn_of_small_disk(self) -> None:
        every, keep = self.config.checkpoint.every, self.config.checkpoint.keep
        to_come = math.ceil((self.config.steps - self.version) / every) if every else 1
        # An old checkpoint goes only once the new one is whole.
        more = min(to_come, max(keep + 1 - len(self.checkpoints.steps()), 1))
        free = shutil.disk_usage(self.folder).free
        if free < self.model_bytes + more * self.checkpoint_bytes:
            loss = (
                "The model itself will not fit" if free < self.model_bytes else "Checkpoints may be left out"
            )
            log.warning(
                f"The disk is too small: {self.folder} has {free / 1e9:.3g} GB free, and needs "
                f"{self.model_bytes / 1e9:.3g} GB for the model and {more * self.checkpoint_bytes / 1e9:.3g} GB "
                f"for checkpoints. {loss}. Free some space, lower checkpoint.keep, or choose another output."
            )

    @property
    def last_evaluated(self) -> int | None:
        return self.evals[-1]["version"] if self.evals else None

    def record_step(self, batch: Batch, metrics: dict[str, Any]) -> None:
        self.writer.record_step(batch, metrics)
        self.queue.done(batch.step)
        self.version = batch.step + 1
        self.history.append(metrics)
        self.trackers.log(batch.step, {key: value for key, value in metrics.items() if value is not None})
        self.progress.step(metrics)
        self._warn(metrics)
        if self.config.checkpoint.every and self.version % self.config.checkpoint.every == 0:
            self._try_checkpoint(leaving=self.model_bytes + _SPARE_BYTES)

    def record_eval(self, evaluation: Evaluation) -> None:
        self.writer.record_eval(self.version, evaluation.metrics, evaluation.answers)
        self.evals.append({"version": self.version} | evaluation.metrics)
        self.trackers.log(self.version, evaluation.metrics)
        self.progress.evaluation(self.version, evaluation.metrics)
        if fall := accuracy_collapse(self.evals):
            self._warn_once(fall.kind, fall.message)

    def _warn(self, metrics: dict[str, Any]) -> None:
        if metrics["skipped"]:
            cause = "the loss" if metrics["loss"] is None else "the gradient"
            if sum(row["skipped"] for row in self.history[-_SKIPS_IN_A_ROW:]) == _SKIPS_IN_A_ROW:
                raise RunError(
                    f"Stopped: {cause} was not finite {_SKIPS_IN_A_ROW} steps in a row, and none reached the weights. "
                    "Check the size of the rewards and your own functions, lower optim.lr, or try dtype=float32."
                )
            log.warning("Step %d: %s is not finite, so the update was skipped.", metrics["step"], cause)
        for kind, warning in diagnose(self.history, self.config).items():
            self._warn_once(kind, warning)

    def _warn_once(self, kind: str, warning: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            log.warning(warning)

    def _checkpoint(self) -> None:
        if self.saved != self.version:
            self.workers.wait()  # what older weights owe could not be sampled after a resume
            self.progress.activity("saving")
            self.writer.flush()
            self.checkpoints.save(self.version, self.tensors, self.queue.files(), self.config.checkpoint.keep)
            self.saved = self.version

    def _try_checkpoint(self, leaving: int = 0) -> None:
        try:
            if leaving and shutil.disk_usage(self.folder).free < self.checkpoint_bytes + leaving:
                raise OSError(errno.ENOSPC, "it would leave no room on the disk for the model")
            self._checkpoint()
        except (OSError, RunError) as error:
            log.warning(
                "Could not write a checkpoint (%s); the last good state is step %d.", error, self.saved or 0
            )

    def _save_model(self) -> None:
        """Write model/, at the cost of all but the newest checkpoint if the disk has filled up."""
        self.progress.activity("saving")
        try:
            with replacing(self.folder / "model") as partial:
                self.workers.learner.save_model(partial)
        except (OSError, SafetensorError) as error:
            older = self.checkpoints.steps()[:-1]
            if not older or not any(words in str(error) for words in ("No space", "quota")):
                raise
            log.warning("Removing %s to make room for the model.", self.checkpoints.path(older[0]))
            remove(self.checkpoints.path(older[0]))
            self._save_model()

    def _how_to_resume(self) -> str:
        return f"`offbeat resume {self.folder}` carries on from step {self.saved or 0}."

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Around the loop: however it ends, the folder says so and can be resumed."""
        status = "failed"
        self.progress.start(self.version, self.config.steps)
        try:
            yield
            try:
                self._save_model()  # first, since a checkpoint is three times its size
            except (OSError, SafetensorError):
                self._try_checkpoint()
                raise
            self._try_checkpoint()
            remove(self.queue.folder)
            status = "finished"
        except Interrupted:  # raised only between updates
            self._try_checkpoint()
            status = "interrupted"
            raise Interrupted(f"Stopped. {self._how_to_resume()}") from None
        except KeyboardInterrupt:  # may have come in the middle of one
            status = "interrupted"
            raise
        except LearnerLost:
            raise
        except (RunError, InputError):
            if self.version:
                self._try_checkpoint()
            raise
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"Cannot write to {self.folder} ({error}). With room, {self._how_to_resume()}"
            ) from error
        finally:
            self.progress.close()
            self.trackers.close()
            with contextlib.suppress(OSError):
                self.writer.flush()
                self.writer.update(status=status)
