"""Defines the state of a run. A checkpoint is this, with the learner's tensors, written down."""

from dataclasses import dataclass
from typing import Any

from offbeat.trainer.buffer import Buffer
from offbeat.trainer.replay import Replay


@dataclass
class TrainState:
    step: int  # the next one, which is also the version of the weights
    buffer: Buffer  # batches that are sampled and wait for their step
    history: list[dict[str, Any]]  # each step's metrics
    evals: list[dict[str, Any]]
    method: dict[str, Any]  # what the method remembers
    replay: Replay  # groups that were learned from, and wait to be used again

    @property
    def evaluated(self) -> bool:
        """This is true once the present weights have been evaluated."""
        return bool(self.evals) and self.evals[-1]["version"] == self.step
