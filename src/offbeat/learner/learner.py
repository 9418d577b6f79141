"""Makes one update from a list of train samples. Micro-batches and chunks only add up, so they change nothing."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from offbeat.algorithms import Method, Tokens, entropy, exact_kl
from offbeat.config import Config
from offbeat.errors import RunError
from offbeat.learner.logprobs import Layout, micro_batches
from offbeat.learner.optimiser import Optimiser, learning_rate
from offbeat.learner.policy import HiddenStates, Policy
from offbeat.learner.reference import ReferenceModel
from offbeat.learner.self_check import try_tuned_path
from offbeat.models import LanguageModel, retry_smaller
from offbeat.models.hardware import repeatable
from offbeat.models.memory import RECOMPUTE_ABOVE, count_weights, micro_batch_tokens
from offbeat.models.self_check import warn_of_plain_path, warn_without
from offbeat.samples import TrainSample

log = logging.getLogger("offbeat")
T = TypeVar("T")

# What a pass with no samples runs on. Learners that share a model must all make the same number of passes.
_FILLER = TrainSample([0], [0])


@dataclass
class Update:
    loss: float = 0.0
    clipped_tokens: int = 0
    logprobs: list[list[float]] = field(default_factory=list)  # per sample, before the update
    grad_norm: float = 0.0
    lr: float = 0.0

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class ReferenceStats:
    """These compare the policy with the reference model at each of a sample's tokens."""

    kl: list[float]  # from the reference model
    entropy: list[float]
    logprobs: list[float]


class Learner:
    policy_type = Policy

    def __init__(
        self, model: LanguageModel, method: Method, config: Config, on_pass: Callable[[], None] = lambda: None
    ) -> None:
        """`on_pass` is called before each micro-batch, and may raise to abandon the step."""
        self.method, self.config, self.on_pass = method, config, on_pass
        if config.needs_reference_model:
            self.reference = ReferenceModel(model, config, self.policy_type)
        self.policy = self.policy_type(model, config)
        self.optimiser = Optimiser(self.policy.parameters, config.optim)
        self.max_tokens = micro_batch_tokens(config, model.architecture, count_weights(model))

    def tune(self) -> bool:
        """Take the tuned path if the config allows it and it passes the start-up check."""
        reason = try_tuned_path(self.policy) if self.config.speed.path == "auto" else None
        if reason and self.policy.gpu_kernels:
            self.policy.gpu_kernels, kernels_fault = False, reason
            if not (reason := try_tuned_path(self.policy)):
                warn_without("Learning", "the GPU kernels", kernels_fault)
        if reason:
            warn_of_plain_path(reason)
        if self.policy.tuned and self.config.needs_reference_model:
            self.reference.policy.gpu_kernels = self.policy.gpu_kernels
            with self.reference.in_use():
                self.reference.policy.tune()
        return self.policy.tuned

    def step(self, samples: Sequence[TrainSample], step: int) -> Update:
        """Take an optimiser step, unless the loss or the gradient is not finite."""
        try:
            update = self.accumulate(samples)
            norm = self.optimiser.gradient_norm()
            update.grad_norm = float(norm)
            update.lr = learning_rate(step, self.config.steps, self.config.optim)
            if update.finite:
                self.optimiser.step(update.lr, norm)
                self.policy.cast()
            return update
        finally:
            self.policy.drop_gradients()  # the engine can use the room

    def accumulate(self, samples: Sequence[TrainSample]) -> Update:
        """Leave the gradient of the samples' loss on the parameters."""
        reference = self.logprobs(samples, reference=True) if self.method.algorithm.kl_coef else None

        def all_passes(batches: list[list[int]]) -> Update:
            self.policy.zero_gradients()
            update = Update(logprobs=[[] for _ in samples])
            for indices in batches:
                self._backward(indices, samples, reference, update)
            return update

        with repeatable(self.policy.model.device):
            return self._within_memory(samples, all_passes)

    def _backward(
        self,
        indices: list[int],
        step_samples: Sequence[TrainSample],
        reference: list[list[float]] | None,
        update: Update,
    ) -> None:
        self.on_pass()
        samples = [step_samples[index] for index in indices] or [_FILLER]
        layout = Layout(self.policy, samples)
        with self.policy.recomputing() if self._should_recompute(samples) else contextlib.nullcontext():
            hidden = self.policy.forward(samples)
        constants = self._constants(samples, layout, hidden)
        if reference is not None and indices:
            # Where there is no regulariser, exp(reference − logp) must not overflow into 0 · ∞.
            joined = layout.join([reference[index] for index in indices])
            constants["reference"] = joined.masked_fill(constants["scale"] == 0, -1e4)

        # Each chunk goes through the output layer and back at once; the rest of the model follows, in one go.
        logprobs, gradients, losses, clips = [], [], [], []
        for chunk in layout.chunks:
            states = hidden.states[chunk].detach().requires_grad_()
            logits = layout.logits(hidden, states, chunk)
            logp, top = layout.pick_with_top(logits, chunk, self.method.algorithm.score_centering)
            tokens = Tokens(
                logp=logp,
                top=top,
                entropy=entropy(logits.float().log_softmax(-1))
                if self.method.algorithm.entropy_coef
                else None,
                **{name: values[chunk] for name, values in constants.items()},
            )
            del logits
            loss, clipped = self.method.loss(tokens)
            loss.backward()
            assert states.grad is not None
            gradients.append(states.grad)
            logprobs.append(tokens.logp.detach())
            losses.append(loss.detach())
            clips.append(clipped.sum())
        if hidden.states.requires_grad:
            hidden.states.backward(torch.cat(gradients))
        for chunk_loss in torch.stack(
            losses
        ).tolist():  # read only now, so that a GPU never waits for the host
            update.loss += chunk_loss
        update.clipped_tokens += int(torch.stack(clips).sum())
        for index, values in zip(indices, layout.apart(torch.cat(logprobs)), strict=bool(indices)):
            update.logprobs[index] = values

    def _constants(
        self, samples: Sequence[TrainSample], layout: Layout, hidden: HiddenStates
    ) -> dict[str, Tensor]:
        """Build the fields of `Tokens` that have no gradient."""
        constants = {
            "old": layout.join([t.old_logprobs or [0.0] * len(t.token_ids) for t in samples]),
            "advantage": layout.spread([t.advantage for t in samples]),
            "scale": layout.spread([t.scale for t in samples]),
            "likelihood": layout.spread([t.likelihood for t in samples]),
        }
        if self.method.algorithm.ratio == "sequence":  # spans chunks, so the output layer runs once more
            log_ratios = (layout.logprobs(hidden) - constants["old"]).split(layout.lengths)
            constants["sequence_log_ratio"] = layout.spread(
                torch.stack([part.mean() for part in log_ratios]).tolist()
            )
        return constants

    def _should_recompute(self, samples: Sequence[TrainSample]) -> bool:
        setting = self.config.optim.gradient_checkpointing
        if setting == "auto":
            return max(len(sample.input_ids) for sample in samples) > RECOMPUTE_ABOVE * self.max_tokens
        return setting

    def logprobs(self, samples: Sequence[TrainSample], reference: bool = False) -> list[list[float]]:
        """Score each sample's tokens under the policy, or under the reference model."""
        policy = self.reference.policy if reference else self.policy

        def measure(batch: list[TrainSample], layout: Layout) -> list[list[float]]:
            return layout.apart(layout.logprobs(policy.forward(batch)))

        with self.reference.in_use() if reference else contextlib.nullcontext():
            return self._for_each(samples, measure)

    def reference_stats(self, samples: Sequence[TrainSample]) -> list[ReferenceStats]:
        def measure(batch: list[TrainSample], layout: Layout) -> list[ReferenceStats]:
            sides = (layout.distributions(one.forward(batch)) for one in (self.policy, self.reference.policy))
            parts = [
                torch.stack([exact_kl(now, then), entropy(now), layout.pick(now, chunk)])
                for chunk, now, then in zip(layout.chunks, *sides, strict=True)
            ]
            return list(map(ReferenceStats, *map(layout.apart, torch.cat(parts, 1))))

        with self.reference.in_use():
            return self._for_each(samples, measure)

    @torch.no_grad()
    def _for_each(
        self, samples: Sequence[TrainSample], measure: Callable[[list[TrainSample], Layout], list[T]]
    ) -> list[T]:
        """Measure a micro-batch at a time, and give the results in the samples' order."""

        def all_passes(batches: list[list[int]]) -> list[T]:
            found: dict[int, T] = {}
            for indices in batches:
                self.on_pass()
                batch = [samples[index] for index in indices] or [_FILLER]
                found.update(zip(indices, measure(batch, Layout(self.policy, batch)), strict=bool(indices)))
            return [found[index] for index in range(len(samples))]

        return self._within_memory(samples, all_passes)

    def _within_memory(self, samples: Sequence[TrainSample], work: Callable[[list[list[int]]], T]) -> T:
        """Do `work` on the samples' micro-batches, starting again with smaller ones when memory runs out."""
        return retry_smaller(lambda: work(micro_batches(self.policy, samples, self.max_tokens)), self._shrink)

    def _shrink(self) -> None:
        self.policy.drop_gradients()
        if self.max_tokens == 1:
            raise RunError("Out of memory on a single sequence. Lower rollout.max_tokens, or use lora.")
        self.max_tokens //= 2
        log.warning("Out of memory while learning; halving the micro-batch to %d tokens.", self.max_tokens)

    def weights(self, reference: bool = False) -> Any:
        """Give the policy's weights, or the reference model's, in the form that the run's engine loads."""
        policy = self.reference.policy if reference else self.policy
        return policy.model.weights(merged=self.config.rollout.engine == "vllm")

    def tensors(self) -> Mapping[str, Mapping[str, Any]]:
        """Give the live master weights and optimiser state, by checkpoint file and name."""
        return {"weights": self.policy.parameters, "optimiser": self.optimiser.state}

    def restore(self, read_into: Callable[[Mapping[str, Mapping[str, Any]]], None]) -> None:
        read_into(self.tensors())
        self.policy.cast()

    def save_model(self, folder: Path) -> None:
        self.policy.model.save(folder, dict(self.policy.parameters))
