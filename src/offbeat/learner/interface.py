"""Defines what a learner offers, whether it is in this process or on a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from offbeat.algorithms import Loss
from offbeat.runs.checkpoints import Tensors
from offbeat.runs.writing import Saving
from offbeat.samples import TrainSample


@dataclass
class LossOutput:
    """This is what one call of `forward_backward` measured."""

    loss: float = 0.0
    clipped_tokens: int = 0  # those with an advantage that the mask removed
    logprobs: list[list[float]] = field(default_factory=list)  # [samples][tokens]


@dataclass(frozen=True)
class StepOutput:
    """This is what one call of `optim_step` measured."""

    grad_norm: float  # before clipping
    skipped: bool  # the loss or the gradient was not finite, so nothing changed


@dataclass(frozen=True)
class ReferenceStats:
    """These compare the policy with the reference model at each of a sample's tokens."""

    kl: list[float]  # from the reference model
    entropy: list[float]
    logprobs: list[float]


class Learner(Protocol):
    """A learner holds the trained weights and their optimiser, and changes them by the gradient of train samples.

    An update is any number of calls of `forward_backward`, and then one `optim_step`. It knows nothing of rewards,
    groups or methods: each token comes with its advantage and its weight. `LocalLearner` works in this process and
    `RemoteLearner` on a cluster. Each value that it gives for a token outside `loss_mask` is 0.
    """

    on_wait: Callable[[], None]  # it calls this while other processes do its work, and the caller may set it

    def forward_backward(self, samples: Sequence[TrainSample], loss: Loss) -> LossOutput:
        """Add the gradient of the samples' summed loss to that of the calls since the last `optim_step`."""

    def optim_step(self, lr: float) -> StepOutput:
        """Clip the gradient, take one step of AdamW, and clear the gradient."""

    def logprobs(self, samples: Sequence[TrainSample], reference: bool = False) -> list[list[float]]:
        """Score each sample's tokens under the present weights, or under the reference model."""

    def frozen_logprobs(self, samples: Sequence[TrainSample], role: str) -> list[list[float]]:
        """Score each sample's tokens under a frozen model that was loaded beside the policy."""

    def reference_stats(self, samples: Sequence[TrainSample]) -> list[ReferenceStats]:
        """Measure the exact KL from the reference model, and the entropy, at each token."""

    def weights(self, reference: bool = False, merged: bool = False) -> Any:
        """Give what a sampler's `load_weights` takes: the trained weights, or all with any adapters merged in."""

    def tensors(self) -> Tensors:
        """Give what `save` writes, under "weights" and "optimiser" and then by name. Remote ones are stand-ins."""

    def save(self, folder: Path) -> Saving:
        """Start to write the weights and the optimiser's state into a folder. Later steps do not change them."""

    def load(self, folder: Path, only_weights: bool = False) -> None:
        """Read the weights and the optimiser's state from a checkpoint's folder."""

    def save_model(self, folder: Path) -> None:
        """Write a new folder that transformers can load, or under LoRA one that PEFT can."""


def with_old_logprobs(
    samples: list[TrainSample], learner: Learner, reference: bool = False
) -> list[TrainSample]:
    """Give the samples that lack old log-probs those of the present weights, or of the reference model."""
    lacking = [one for one in samples if not one.old_logprobs]
    found = iter(learner.logprobs(lacking, reference) if lacking else ())
    return [one if one.old_logprobs else replace(one, old_logprobs=next(found)) for one in samples]
