"""Fills the buffer as the schedule says, and draws each step's batch from it."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from offbeat.console.signals import Stop
from offbeat.envs import Episode
from offbeat.envs.overlapping import OverlappingRunner
from offbeat.envs.runner import RolloutRunner
from offbeat.policy import Policy
from offbeat.records import Batch
from offbeat.trainer.schedule import AutoSchedule, steps_to_sample
from offbeat.trainer.setup import Setup
from offbeat.trainer.state import TrainState, UnderWay

T = TypeVar("T")
Announce = Callable[[str], None]  # hears what the run is now busy with


class Feeder:
    """A feeder gives the sampler its weights, and has the method collect the batches that those must sample.

    This one lets each version sample all of its batches before the weights change, so no old weights are kept.
    """

    def __init__(self, setup: Setup, policy: Policy, state: TrainState, stop: Stop) -> None:
        self.config, self.method, self.policy = setup.config, setup.method, policy
        self.state, self.check, schedule = state, stop.check, setup.config.schedule
        self.runner = RolloutRunner(policy.samplers, setup.inputs.scorer)
        self.takes_turns = not self.config.cluster or self.config.cluster.colocate  # with the learner
        self._auto = AutoSchedule(schedule.sync_offset) if schedule.is_auto else None
        self._first_unstarted = state.buffer.first_unsampled
        self._synced: tuple[int, int] | None = None  # the engine's version, and the step of its last use
        policy.learner.on_wait = self._poll  # a remote learner leaves the driver free to run episodes

    def next_batch(self, announce: Announce) -> Batch:
        if steps := self._steps_to_start():
            announce(f"sampling {len(steps)} batches" if len(steps) > 1 else "sampling")
            self._sync(version := 0 if self.config.schedule.offline else self.state.step)
            self.runner.start(self.method.fill(steps, version, self.state.method, self._put))
        if self.takes_turns or self.state.step >= self.state.buffer.first_unsampled:
            self.runner.finish(self.check)
        return self.state.buffer.get(self.state.step)

    def beside(self, learn: Callable[[], T]) -> T:
        """Learn, while whatever need not wait for that goes on."""
        return learn()

    def end_step(self) -> dict[str, Any]:
        """Take the step's batch out of the buffer, and give the metrics of its sampling."""
        self.state.buffer.done(self.state.step)
        parts = ("sampling", "reward", "tools") if self.config.has_turns else ("sampling", "reward")
        seconds = {f"seconds/{part}": self.runner.seconds.pop(part, 0.0) for part in parts}
        return ({"sync_interval": self._auto.interval} if self._auto else {}) | seconds

    def run(self, episode: Episode[T]) -> T:
        """Run an episode that is no part of a step, such as an evaluation, on the present weights."""
        self._sync(self.state.step)
        seconds = self.runner.seconds.copy()
        result = self.runner.run(episode, self.check)
        self.runner.seconds = seconds
        self.policy.rest_samplers()
        return result

    def before_checkpoint(self) -> None:
        if self._synced and self._synced[1] < self.state.step:
            self.runner.finish()  # the sampler's weights are gone after a resume, so its batches are needed now

    def _steps_to_start(self) -> range:
        where = self.state.step, self._first_unstarted, self.config.steps
        if self._auto:
            steps = self._auto.steps_to_sample(*where, self.state.history)
        else:
            steps = steps_to_sample(*where, self.config.schedule)
        self._first_unstarted += len(steps)
        return steps

    def _sync(self, version: int) -> None:
        """Give the engine the learner's present weights or, for an older version, the reference model's."""
        self.runner.clear_engines(self.check)
        if self._synced is None or self._synced[0] != version:
            self.policy.sync(reference=version != self.state.step)
        self._synced, self.runner.version = (version, self.state.step), version

    def _poll(self) -> None:
        self.runner.poll()

    def _put(self, batch: Batch) -> None:
        self.state.buffer.put(batch)
        self.policy.rest_samplers()


class OverlappingFeeder(Feeder):
    """This is `schedule.max_staleness`. It starts batches that many steps ahead, and waits only for the next.

    The run's state changes only as a step ends, so a checkpoint at any moment holds what was under way then.
    """

    runner: OverlappingRunner

    def __init__(self, setup: Setup, policy: Policy, state: TrainState, stop: Stop) -> None:
        super().__init__(setup, policy, state, stop)
        self.runner = OverlappingRunner(policy.samplers, setup.inputs.scorer, not self.config.has_turns)
        self._saved: UnderWay | None = state.under_way or UnderWay(state.step)  # until it has started again
        self._first_unstarted, self._under_way = self._saved.first_unstarted, dict(self._saved.steps)
        self._remembered, self._collected = copy.deepcopy(state.method), dict[int, Batch]()
        self._samples_beside = False  # the learner is at work, and the samplers have devices of their own

    def next_batch(self, announce: Announce) -> Batch:
        step, runner = self.state.step, self.runner
        if saved := self._saved:
            self._saved = None
            for later, version in saved.steps.items():
                runner.start(self._collect(later, version))
            runner.replay(saved.answers)
        # Single turns start no sooner than they are decoded, so that more of them race each other.
        if not self._has_enough():
            announce("sampling")
            self._sync(step)
            for later in self._steps_to_start():
                self._under_way[later] = step
                runner.start(self._collect(later, step))
        runner.finish(self.check, until=lambda: self._has(step))
        if self.takes_turns:
            if not runner.repeats:
                runner.take_turns(self.check)
            self._rest()
        return self._collected.pop(step, None) or self.state.buffer.get(step)

    def beside(self, learn: Callable[[], T]) -> T:
        if self.takes_turns:
            return self.runner.call_beside(learn)
        self._samples_beside = True
        try:
            result = learn()
        finally:
            self._samples_beside = False
        if self.runner.repeats:
            with contextlib.suppress(Exception):  # so that the step is recorded. The next raises it again.
                self.runner.finish(until=self._has_enough)
        self._rest()
        return result

    def end_step(self) -> dict[str, Any]:
        state, runner = self.state, self.runner
        while self._collected:
            state.buffer.put(self._collected.pop(min(self._collected)))
        oldest = min(self._under_way.values(), default=state.step + 1)
        runner.log = [answer for answer in runner.log if answer.version >= oldest]
        state.under_way = UnderWay(self._first_unstarted, dict(self._under_way), list(runner.log))
        state.method = copy.deepcopy(self._remembered)
        return super().end_step()

    def before_checkpoint(self) -> None:
        """Nothing has to finish first."""

    def _collect(self, step: int, version: int) -> Episode[None]:
        (batch,) = yield from self.method.collect(range(step, step + 1), version, self._remembered)
        self.method.remember(batch, self._remembered)
        versions = [one.version for group in batch.groups for one in group.trajectories]
        oldest = min((one for one in versions if one is not None), default=version)
        self._collected[step] = dataclasses.replace(batch, version=oldest)
        del self._under_way[step]

    def _has(self, step: int) -> bool:
        return step >= self.config.steps or (step < self._first_unstarted and step not in self._under_way)

    def _has_enough(self) -> bool:
        """Tell whether the present weights have sampled their share, which no clock may decide for single turns.

        Their share ends with this step's batch or, where they are sampled beside the learner, with the next.
        """
        step = self.state.step
        return self.runner.repeats and self._has(step) and (self.takes_turns or self._has(step + 1))

    def _poll(self) -> None:
        if self._samples_beside and not self._has_enough():
            self.runner.poll()

    def _rest(self) -> None:
        self.runner.interrupt()
        self.policy.rest_samplers()
