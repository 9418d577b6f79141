"""Writes a run's state and its final model, and reads the state back, minding the room on the disk."""

import contextlib
import errno
import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
from safetensors import SafetensorError

from offbeat.config import Config, ModelSettings
from offbeat.errors import RunError
from offbeat.learner import Learner
from offbeat.models.saving import adapt_template, published_dtype
from offbeat.models.sources import opening
from offbeat.runs import Run
from offbeat.runs.best import Best, Evaluation, best_key, score_in
from offbeat.runs.checkpoints import Checkpoints, Unfinished
from offbeat.runs.files import remove, replacing
from offbeat.runs.run import adapts_template
from offbeat.runs.writer import RunWriter
from offbeat.trainer.buffer import Buffer
from offbeat.trainer.replay import Replay
from offbeat.trainer.state import TrainState, UnderWay

log = logging.getLogger("offbeat")

_SPARE_BYTES = 32 * 2**20  # beside the model's weights, for its tokenizer and the logs


class Checkpointer:
    def __init__(self, run: Run, config: Config, learner: Learner, saved: int | None) -> None:
        """`saved` is the step of the newest good checkpoint, if there is one."""
        self.run, self.config, self.learner, self.saved = run, config, learner, saved
        self.checkpoints, self.tensors = Checkpoints(run.path), learner.tensors()
        sizes = {
            file: sum(4 * math.prod(t.shape) for t in named.values()) for file, named in self.tensors.items()
        }
        with opening(ModelSettings.of(config)) as name:
            self.rounds = (
                not config.lora and published_dtype(name).itemsize < 4
            )  # model/ and best/ are in 16 bits
        self.model_bytes = sizes["weights"] // 2 if self.rounds else sizes["weights"]
        self.best_bytes = self.model_bytes + sizes["weights"] * self.rounds  # with its weights in fp32
        self.checkpoint_bytes = sum(sizes.values())
        self._unfinished: Unfinished | None = None

    def restore(self) -> TrainState:
        """Put the learner and the folder back to the checkpoint, or to the start."""
        step, writer, waiting, remembered = self.saved or 0, RunWriter(self.run.path), None, {}
        if self.saved is not None:
            self.learner.load(self.checkpoints.path(step))
            waiting, remembered = self.checkpoints.path(step) / "queue", self.checkpoints.state(step)
        writer.update(status="running")
        self.checkpoints.set_aside_after(self.saved)
        writer.rewind(step)
        self._warn_of_small_disk(step)
        buffer = Buffer(self.run.path / "queue", step, waiting)
        replay = Replay.from_lines(remembered.pop("replay", []), buffer.pictures)
        under_way = msgspec.convert(remembered.pop("under_way", None), UnderWay | None, str_keys=True)
        return TrainState(step, buffer, self.run.metrics, self.run.evals, remembered, replay, under_way)

    def _warn_of_small_disk(self, step: int) -> None:
        every, keep = self.config.checkpoint.every, self.config.checkpoint.keep
        to_come = math.ceil((self.config.steps - step) / every) if every else 1
        # An old checkpoint goes only once the new one is whole.
        more = min(to_come, max(keep + 1 - len(self.checkpoints.steps()), 1)) * self.checkpoint_bytes
        if self.config.checkpoint.best and (self.config.data.eval or self.config.data.holdout):
            more += self.best_bytes
        if (free := shutil.disk_usage(self.run.path).free) < self.model_bytes + more:
            loss = (
                "The model itself will not fit" if free < self.model_bytes else "Checkpoints may be left out"
            )
            log.warning(
                f"The disk is too small: {self.run.path} has {free / 1e9:.3g} GB free, and needs "
                f"{self.model_bytes / 1e9:.3g} GB for the model and {more / 1e9:.3g} GB "
                f"for checkpoints. {loss}. Free some space, lower checkpoint.keep, or choose another output."
            )

    def _leave_room_for_model(self, size: int) -> None:
        size += self.model_bytes + _SPARE_BYTES
        if shutil.disk_usage(self.run.path).free < size + self.checkpoint_bytes:
            self.settle()  # one that is being written may take that much more
        if shutil.disk_usage(self.run.path).free < size:
            raise OSError(errno.ENOSPC, "it would leave no room on the disk for the model")

    def start_saving(self, state: TrainState, leave_room_for_model: bool) -> None:
        """Start a checkpoint, after `settle`. The state may change as soon as this returns."""
        if self.saved != state.step:
            if leave_room_for_model:
                self._leave_room_for_model(self.checkpoint_bytes)
            remembered = state.method | ({"replay": state.replay.to_lines()} if state.replay.kept else {})
            remembered |= {"under_way": msgspec.to_builtins(state.under_way)} if state.under_way else {}
            self._unfinished = self.checkpoints.save(
                state.step, self.learner.save, state.buffer.files(), self.config.checkpoint.keep, remembered
            )

    def settle(self, wait: bool = True) -> None:
        """Wait for any checkpoint that is being written, or only take note if it has ended."""
        if (unfinished := self._unfinished) and (wait or unfinished.whole.done()):
            unfinished.whole.exception()  # if Ctrl-C ends this wait, there is still something to abandon
            self._unfinished = None
            with self.tolerating_failure():
                unfinished.whole.result()
                self.saved = unfinished.step

    def abandon(self) -> None:
        """Give up any checkpoint that is being written, and see that nothing more touches the folder."""
        if unfinished := self._unfinished:
            unfinished.tensors.abandon()
            unfinished.whole.exception()
            self._unfinished = None

    @contextlib.contextmanager
    def tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, RunError) as error:
            log.warning(
                "Could not write a checkpoint (%s); the last good state is step %d.", error, self.saved or 0
            )

    def save_model(self) -> None:
        """Write model/, at the cost of all but the newest checkpoint if the disk has filled up."""
        self.settle()
        try:
            with replacing(self.run.path / "model") as partial:
                self._write_model(partial)
        except (OSError, SafetensorError) as error:
            older = self.checkpoints.steps()[:-1]
            if not older or not any(words in str(error) for words in ("No space", "quota")):
                raise
            log.warning("Removing %s to make room for the model.", self.checkpoints.path(older[0]))
            remove(self.checkpoints.path(older[0]))
            self.save_model()

    def _write_model(self, folder: Path) -> None:
        self.learner.save_model(folder)
        if adapts_template(self.run):
            adapt_template(folder, self.config)

    def keep_if_best(self, evals: list[Evaluation]) -> None:
        """Write best/, if the last evaluation, which is of the present weights, beats the one that it holds."""
        if not (key := best_key(self.config, evals)):
            return
        now, kept = evals[-1], Best.of(self.run.path)
        try:
            if kept and (renamed := kept.under(key, evals)) != kept:
                (kept := renamed).write(self.run.path / "best")
            if (score := score_in(now, key)) is not None and (kept is None or kept.is_beaten_by(now)):
                self._save_best(Best(key, score, now["version"], now))
        except (OSError, SafetensorError) as error:
            log.warning("Could not write best/ at step %d (%s). It stays as it was.", now["version"], error)

    def _save_best(self, best: Best) -> None:
        """Write best/, and keep its fp32 weights among the checkpoints if it rounds them."""
        self._leave_room_for_model(self.best_bytes)
        if self.rounds and best.version:
            self.checkpoints.save_best(best.version, {"weights": self.tensors["weights"]})
        try:
            with replacing(self.run.path / "best") as partial:
                self._write_model(partial)
                best.write(partial)
        finally:
            self.checkpoints.remove_other_bests(kept.version if (kept := Best.of(self.run.path)) else 0)

    def how_to_resume(self) -> str:
        self.settle()
        return f"`offbeat resume {self.run.path}` carries on from step {self.saved or 0}."
