"""Defines what the trainer asks of a way to train."""

import abc
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from offbeat.algorithms import Objective
from offbeat.config.parts import FrozenModel
from offbeat.envs import Episode
from offbeat.inputs import Inputs
from offbeat.learner import Learner
from offbeat.records import Batch, Group
from offbeat.samples import TrainSample

State = dict[str, Any]  # plain JSON, which every checkpoint holds
WAVE = 8192  # completions that are collected at once


class Method(abc.ABC):
    """A method decides what a run learns from, and how much each token counts.

    The trainer has it `collect` batches, keeps them until their steps, and hands the learner what `credit` makes of
    each. Whatever a method remembers between steps goes in the `state` that `collect` is given, and whatever it
    needs again at a batch's step goes in the batch's `extras`. Both are saved for it, so that a resume is exact.
    """

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.config, self.objective = inputs, inputs.config, Objective(inputs.config.algorithm)
        self.models: Mapping[str, FrozenModel] = {}  # those to load beside the policy, by role

    @abc.abstractmethod
    def collect(self, steps: range, version: int, state: State) -> Episode[list[Batch]]:
        """Make one batch for each step. The sampler holds the weights of `version`.

        Under `schedule.max_staleness` it moves on from those, and many calls are under way on the one state.
        """

    def remember(self, batch: Batch, state: State) -> None:  # noqa: B027
        """Note in the state that a batch is whole. Until then, a resumed run may ask `collect` for its step again."""

    @abc.abstractmethod
    def credit(self, batch: Batch, learner: Learner) -> list[TrainSample]:
        """List the sequences to learn from, with each token's advantage and weight."""

    def learns_from(self, group: Group) -> bool:
        """Tell whether `schedule.reuse` should keep a group, which then comes to `credit` in batches with no extras."""
        return group.has_signal

    def measure(
        self,
        batch: Batch,
        scored: Sequence[tuple[TrainSample, list[float]]],
        learner: Learner,
        seconds: float,
    ) -> dict[str, Any]:
        """Give a step's own metrics, from the log-probs of what `credit` listed and the `seconds` that those took."""
        return {}

    def evaluate(self, learner: Learner) -> dict[str, Any]:
        """Give the metrics that this method adds to an evaluation."""
        return {}

    def logs(self, batch: Batch) -> Mapping[str, Iterable[dict[str, Any]]]:
        """Give the lines that a step stores beside its rollouts, by the name of their folder."""
        return {}

    def fill(
        self, steps: range, version: int, state: State, put: Callable[[Batch], None], wave: int = WAVE
    ) -> Episode[None]:
        """Hand `put` the steps' batches in order. Many are collected together, so staleness buys batch size."""
        size = max(wave // (self.config.rollout.prompts * self.config.rollout.group_size), 1)
        for start in range(0, len(steps), size):
            # A checkpoint may come at any moment, so the state changes only as the batches are put.
            draft = copy.deepcopy(state)
            for batch in (yield from self.collect(steps[start : start + size], version, draft)):
                self.remember(batch, draft)
                put(batch)
            state.update(draft)
