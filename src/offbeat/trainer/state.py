"""Defines the state of a run. A checkpoint is this, with the learner's tensors, written down."""

from dataclasses import dataclass, field
from typing import Any

from offbeat.envs.overlapping import Answer
from offbeat.trainer.buffer import Buffer
from offbeat.trainer.replay import Replay


@dataclass(frozen=True)
class UnderWay:
    """This is what `schedule.max_staleness` had started between two steps, and not yet put in the buffer."""

    first_unstarted: int
    steps: dict[int, int] = field(default_factory=dict)  # with the version at which each was started
    answers: list[Answer] = field(default_factory=list)  # all that their single turns have been given


@dataclass
class TrainState:
    step: int  # the next one, which is also the version of the weights
    buffer: Buffer  # batches that are sampled and wait for their step
    history: list[dict[str, Any]]  # each step's metrics
    evals: list[dict[str, Any]]
    method: dict[str, Any]  # what the method remembers
    replay: Replay  # groups that were learned from, and wait to be used again
    under_way: UnderWay | None = None

    @property
    def evaluated(self) -> bool:
        """This is true once the present weights have been evaluated."""
        return bool(self.evals) and self.evals[-1]["version"] == self.step
