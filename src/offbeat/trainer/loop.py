"""The training loop is the same for every method and schedule."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offbeat.console.signals import Stop
from offbeat.envs.runner import RolloutRunner
from offbeat.errors import RunError
from offbeat.evals.episodes import evaluate_sets
from offbeat.formats.lines import rollout_lines
from offbeat.inputs.reading import training_data_marks
from offbeat.policy import Policy
from offbeat.records import Batch
from offbeat.runs.best import best_key, evaluations_without_gain
from offbeat.trainer.checkpointer import Checkpointer
from offbeat.trainer.listeners import Listener
from offbeat.trainer.schedule import AutoSchedule, steps_to_sample
from offbeat.trainer.setup import Setup
from offbeat.trainer.state import TrainState
from offbeat.trainer.update import learn, learn_again

log = logging.getLogger("offbeat")

_SKIPS_IN_A_ROW = 3


@dataclass
class Trainer:
    """A trainer takes a run from its state to its last step.

    At each step it gives the sampler new weights if the schedule says so, has the method fill the buffer, and
    learns from the step's batch. Between steps it evaluates, writes checkpoints and tells its listeners.
    """

    setup: Setup
    policy: Policy
    runner: RolloutRunner
    state: TrainState
    checkpointer: Checkpointer
    listeners: Sequence[Listener]
    stop: Stop
    _synced: tuple[int, int] | None = None  # the version that the engine holds, and the step of its last use
    _in_mid_step: bool = False  # the weights have had some of a step's updates, so they must not be saved

    def train(self) -> None:
        config, method, state, runner = self.setup.config, self.setup.method, self.state, self.runner
        assigned = state.buffer.first_unsampled  # every step before this one is sampled, or on its way
        auto = AutoSchedule(config.schedule.sync_offset) if config.schedule.is_auto else None
        while state.step < config.steps:
            self.evaluate_if_due()
            if reason := self.reason_to_finish():
                log.info("Finishing after %d of %d steps, since %s.", state.step, config.steps, reason)
                break
            started = time.perf_counter()

            # No old weights are kept: each version is given all of its batches before the learner moves on.
            where = state.step, assigned, config.steps
            if (
                steps := auto.steps_to_sample(*where, state.history)
                if auto
                else steps_to_sample(*where, config.schedule)
            ):
                version, assigned = 0 if config.schedule.offline else state.step, steps.stop
                self.sync(version, f"sampling {len(steps)} batches" if len(steps) > 1 else "sampling")
                runner.start(method.fill(steps, version, state.method, self.enqueue))
            # A cluster learns while later batches are sampled. On shared devices, they take turns.
            if not config.cluster or config.cluster.colocate or state.step >= state.buffer.first_unsampled:
                runner.finish(self.stop.check)

            self.tell("on_activity", "learning")
            batch = state.buffer.get(state.step)
            metrics = learn(batch, self.policy.learner, method, config)
            self.reuse(batch, metrics)
            metrics |= {"sync_interval": auto.interval} if auto else {}
            metrics["seconds"] = time.perf_counter() - started
            parts = ("sampling", "reward", "tools") if config.has_turns else ("sampling", "reward")
            metrics |= {f"seconds/{part}": runner.seconds.pop(part, 0.0) for part in parts}

            state.buffer.done(state.step)
            state.history.append(metrics)
            state.step += 1
            self.tell("on_logs", {"rollouts": rollout_lines(batch), **method.logs(batch)})
            self.tell("on_step", metrics)
            self.stop_if_diverged()
            if config.checkpoint.every and state.step % config.checkpoint.every == 0:
                self.checkpoint(periodic=True)
            self.checkpointer.settle(wait=False)
        self.evaluate_if_due(last=True)

    def reuse(self, batch: Batch, metrics: dict[str, Any]) -> None:
        """Make a step's further updates under `schedule.reuse`, and add them to its metrics."""
        config, method, replay = self.setup.config, self.setup.method, self.state.replay
        if config.schedule.reuse > 1:
            started, self._in_mid_step = time.perf_counter(), True
            replay.add(batch, [group for group in batch.groups if method.learns_from(group)])
            with self.stop.deferred():
                batches = replay.batches(batch.step, config.rollout.prompts, config.schedule.reuse)
                metrics["updates"] += learn_again(batches, self.policy.learner, method, config)
            metrics["seconds/learning"] += time.perf_counter() - started
            self._in_mid_step = False

    def reason_to_finish(self) -> str | None:
        patience, key = self.setup.config.eval.patience, best_key(self.setup.config, self.state.evals)
        if patience and key and evaluations_without_gain(self.state.evals, key) >= patience:
            return f"{key} has not improved in {patience} evaluations (eval.patience)"
        return "a callback returned True" if any(one.asks_to_finish for one in self.listeners) else None

    def evaluate_if_due(self, last: bool = False) -> None:
        config, state, sets = self.setup.config, self.state, self.setup.inputs.eval
        due = last or state.step == 0 or (config.eval.every and state.step % config.eval.every == 0)
        if due and sets and not state.evaluated:
            self.sync(state.step, "evaluating")
            seconds = self.runner.seconds.copy()
            episode = evaluate_sets(sets, self.setup.inputs.envs, config, state.step, state.evals)
            result = self.runner.run(episode, self.stop.check)
            self.runner.seconds = seconds  # an evaluation is no part of a step
            self.policy.rest_samplers()
            own = self.setup.method.evaluate(self.policy.learner)
            marks = training_data_marks(self.setup.inputs.data.on_training_data)
            state.evals.append({"version": state.step} | marks | result.metrics | own)
            self.tell("on_answers", state.step, result.answers)
            self.tell("on_eval", state.evals[-1])
        if state.evaluated:  # also when a run resumes between an evaluation and this
            self.checkpointer.keep_if_best(state.evals)

    def sync(self, version: int, activity: str) -> None:
        """Give the engine the learner's present weights or, for an older version, the reference model's."""
        self.tell("on_activity", activity)
        self.runner.finish(self.stop.check)
        if self._synced is None or self._synced[0] != version:
            self.policy.sync(reference=version != self.state.step)
        self._synced, self.runner.version = (version, self.state.step), version

    def enqueue(self, batch: Batch) -> None:
        self.state.buffer.put(batch)
        self.policy.rest_samplers()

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
            if self._synced and self._synced[1] < self.state.step:
                self.runner.finish()  # the sampler's weights are gone after a resume, so its batches are needed now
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
