"""Where a step's batch comes from: the sampler, or a rollout file."""

from collections.abc import Iterator
from typing import Protocol

from offbeat.config import Config
from offbeat.errors import InputError
from offbeat.records import Batch

__all__ = ["BatchSource", "check_trainable"]


class BatchSource(Protocol):
    def batches(self, steps: range, version: int) -> Iterator[Batch]:
        """One batch per step, in order, from the policy's weights as they are now."""


def check_trainable(config: Config) -> None:
    if config.data.train is None and config.data.rollouts is None:
        raise InputError(
            "Nothing to train on. Add data.train=FILE, or data.train=arithmetic to try things out."
        )
    advantage = config.algorithm.advantage
    built_in = isinstance(advantage, str) and ":" not in advantage
    if config.rollout.group_size == 1 and built_in and config.data.rollouts is None:
        raise InputError(
            "rollout.group_size is 1, so each reward would be its own baseline and every advantage 0. Use 2 or more."
        )
