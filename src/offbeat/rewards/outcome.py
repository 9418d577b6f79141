"""What one reward says about a batch of attempts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from offbeat.records import Attempt


@dataclass(frozen=True, slots=True)
class Outcome:
    """No value and no error means that the reward does not apply. No value and an error means it failed."""

    value: float | None
    error: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    cause: BaseException | None = None  # what a user's function raised

    @property
    def failed(self) -> bool:
        return self.value is None and self.error is not None


@dataclass(frozen=True, slots=True)
class Context:
    """What users' functions may ask about the run, and where the metrics that they log collect."""

    step: int
    total_steps: int
    tokenizer: Any
    evaluating: bool = False
    metrics: dict[str, list[float]] = field(default_factory=dict)


class Judge(Protocol):
    """A built-in reward or a user's function."""

    name: str

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Outcome]: ...

    def close(self) -> None: ...
