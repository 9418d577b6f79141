"""What one reward says about a batch of attempts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offbeat.records import Attempt


@dataclass(frozen=True, slots=True)
class RewardResult:
    """No value and no error means that the reward does not apply. No value and an error means it failed."""

    value: float | None
    error: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    cause: BaseException | None = None  # what a user's function raised

    @property
    def failed(self) -> bool:
        return self.value is None and self.error is not None


@dataclass(frozen=True, slots=True)
class RewardContext:
    """What users' functions may ask about the run, and where the metrics that they log collect."""

    step: int
    total_steps: int
    tokenizer: Any
    evaluating: bool = False
    metrics: dict[str, list[float]] = field(default_factory=dict)


class RewardFn(ABC):
    """A built-in reward or a user's function."""

    name: str

    @abstractmethod
    def __call__(self, attempts: Sequence[Attempt], context: RewardContext) -> list[RewardResult]: ...

    def close(self) -> None:  # noqa: B027
        """Stops any process or thread that the reward started."""
