"""The training loop is the same for every method and schedule."""

import functools
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offbeat.console.signals import Stop
from offbeat.errors import RunError
from offbeat.evals.episodes import evaluate_sets
from offbeat.formats.lines import rollout_lines
from offbeat.inputs.reading import training_data_marks
from offbeat.policy import Policy
from offbeat.records import Batch
from offbeat.runs.best import best_key, evaluations_without_gain
from offbeat.trainer.checkpointer import Checkpointer
from offbeat.trainer.feeder import Feeder
from offbeat.trainer.listeners import Listener
from offbeat.trainer.replay import update_size
from offbeat.trainer.setup import Setup
from offbeat.trainer.state import TrainState
from offbeat.trainer.update import learn, learn_again

log = logging.getLogger("offbeat")

_SKIPS_IN_A_ROW = 3


@dataclass
class Trainer:
    """A trainer takes a run from its state to its last step.

    At each step it takes a batch from its feeder, which follows the schedule, and learns from it. Between steps it
    evaluates, writes checkpoints and tells its listeners.
    """

    setup: Setup
    policy: Policy
    feeder: Feeder
    state: TrainState
    checkpointer: Checkpointer
    listeners: Sequence[Listener]
    stop: Stop
    _in_mid_step: bool = False  # the weights have had some of a step's updates, so they must not be saved

    def train(self) -> None:
        config, method, state, feeder = self.setup.config, self.setup.method, self.state, self.feeder
        while state.step < config.steps:
            self.evaluate_if_due()
            if reason := self.reason_to_finish():
                log.info("Finishing after %d of %d steps, since %s.", state.step, config.steps, reason)
                break

            started = time.perf_counter()
            batch = feeder.next_batch(functools.partial(self.tell, "on_activity"))
            self.tell("on_activity", "learning")
            metrics = feeder.beside(functools.partial(self.learn, batch)) | feeder.end_step()
            metrics["seconds"] = time.perf_counter() - started

            state.history.append(metrics)
            state.step += 1
            self.tell("on_sampled", state.buffer.first_unsampled)
            self.tell("on_logs", {"rollouts": rollout_lines(batch), **method.logs(batch)})
            self.tell("on_step", metrics)
            self.stop_if_diverged()
            if config.checkpoint.every and state.step % config.checkpoint.every == 0:
                self.checkpoint(periodic=True)
            self.checkpointer.settle(wait=False)
        self.evaluate_if_due(last=True)

    def learn(self, batch: Batch) -> dict[str, Any]:
        """Make a step's update, and any further ones under `schedule.reuse`, and give their metrics."""
        config, method, replay = self.setup.config, self.setup.method, self.state.replay
        metrics = learn(batch, self.policy.learner, method, config)
        if config.schedule.reuse > 1:
            started, self._in_mid_step = time.perf_counter(), True
            fresh = [group for group in batch.groups if method.learns_from(group)]
            replay.add(batch, fresh)
            with self.stop.deferred():
                size = update_size(len(fresh), config.rollout.prompts)
                batches = replay.batches(batch.step, size, config.schedule.reuse)
                metrics["updates"] += learn_again(batches, self.policy.learner, method, config)
            metrics["seconds/learning"] += time.perf_counter() - started
            self._in_mid_step = False
        return metrics

    def reason_to_finish(self) -> str | None:
        patience, key = self.setup.config.eval.patience, best_key(self.setup.config, self.state.evals)
        if patience and key and evaluations_without_gain(self.state.evals, key) >= patience:
            return f"{key} has not improved in {patience} evaluations (eval.patience)"
        return "a callback returned True" if any(one.asks_to_finish for one in self.listeners) else None

    def evaluate_if_due(self, last: bool = False) -> None:
        config, state, sets = self.setup.config, self.state, self.setup.inputs.eval
        due = last or state.step == 0 or (config.eval.every and state.step % config.eval.every == 0)
        if due and sets and not state.evaluated:
            self.tell("on_activity", "evaluating")
            result = self.feeder.run(
                evaluate_sets(sets, self.setup.inputs.envs, config, state.step, state.evals)
            )
            own = self.setup.method.evaluate(self.policy.learner)
            marks = training_data_marks(self.setup.inputs.data.on_training_data)
            state.evals.append({"version": state.step} | marks | result.metrics | own)
            self.tell("on_answers", state.step, result.answers)
            self.tell("on_eval", state.evals[-1])
        if state.evaluated:  # also when a run resumes between an evaluation and this
            self.checkpointer.keep_if_best(state.evals)

    def stop_if_diverged(self) -> None:
        latest = self.state.history[-_SKIPS_IN_A_ROW:]
        if sum(row["skipped"] for row in latest) == _SKIPS_IN_A_ROW:
            cause = "the loss" if latest[-1]["loss"] is None else "the gradient"
            raise RunError(
                f"Stopped: {cause} was not finite {_SKIPS_IN_A_ROW} steps in a row, and none reached the weights. "
                "Check the size of the rewards and your own functions, lower optim.lr, or try dtype=float32."
            )

    def checkpoint(self, periodic: bool = False) -> None:
        """Write the state down. If that fails, the run goes on with a warning.

        Training goes on while a periodic checkpoint is written, unless a listener is to hear of it at this step.
        """
        self.checkpointer.settle()
        if self._in_mid_step:
            return
        before = self.checkpointer.saved
        with self.checkpointer.tolerating_failure():
            self.feeder.before_checkpoint()
            self.tell("on_activity", "saving")
            self.tell("flush")
            self.checkpointer.start_saving(self.state, leave_room_for_model=periodic)
        if not periodic or any(one.awaits_checkpoints for one in self.listeners):
            self.checkpointer.settle()
        if self.checkpointer.saved != before:
            self.tell("on_checkpoint", self.checkpointer.checkpoints.path(self.state.step))

    def tell(self, event: str, *arguments: object) -> None:
        for listener in self.listeners:
            getattr(listener, event)(*arguments)
