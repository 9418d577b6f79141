"""This module defines what every reward function takes and returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offbeat.records import Problem, Trajectory


@dataclass(frozen=True, slots=True)
class RewardResult:
    """This is one trajectory's reward. With no value, it failed if there is an error, and otherwise does not apply."""

    value: float | None
    error: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    cause: BaseException | None = None  # what a user's function raised
    blamed: bool = False  # it failed on what the model wrote, and not for a cause outside the model's reach

    @property
    def failed(self) -> bool:
        return self.value is None and self.error is not None


@dataclass(frozen=True, slots=True)
class RewardContext:
    """The context tells users' functions about the run, and collects the metrics that they log."""

    step: int
    total_steps: int
    tokenizer: Any
    evaluating: bool = False
    max_tokens: int | None = None
    epoch: float = 0.0  # passes over the data so far
    metrics: dict[str, list[float]] = field(default_factory=dict)


class RewardFn(ABC):
    """A reward function, built in or a user's, gives one result for each trajectory in a batch."""

    name: str
    overlaps = False  # True if it mostly waits, and may do so on another thread

    @abstractmethod
    def __call__(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]: ...

    def check(self, problems: Sequence[Problem], has_turns: bool) -> None:  # noqa: B027
        """Raises InputError if these problems could not be scored."""

    def close(self) -> None:  # noqa: B027
        """Stops any process or thread that the reward started."""
