"""Targets in, one optimiser step out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from offbeat.learner.learner import Learner, ReferenceStats, Update
from offbeat.records import TrainSample

__all__ = ["Learner", "Learning", "ReferenceStats", "Update"]


class Learning(Protocol):
    """What the loop asks of one `Learner`, or of several that share a model."""

    def step(self, targets: Sequence[TrainSample], step: int) -> Update: ...

    def logprobs(self, targets: Sequence[TrainSample], as_started: bool = False) -> list[list[float]]: ...

    def drift(self, targets: Sequence[TrainSample]) -> list[ReferenceStats]: ...

    def tensors(self) -> Mapping[str, Mapping[str, Any]]:
        """The live weights and optimiser state, by file and name. Copying into them restores a checkpoint."""

    def restored(self) -> None:
        """Take up what was copied into `tensors`."""

    def save_model(self, folder: Path) -> None: ...
