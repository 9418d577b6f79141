"""One update from a list of targets. Micro-batches and chunks only add up, so they cannot change the result."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from offbeat.algorithms import Method, Tokens, entropy, exact_kl
from offbeat.config import Config
from offbeat.errors import RunError
from offbeat.learner.logprobs import Layout, micro_batches, token_logprobs
from offbeat.learner.optimiser import Optimiser, learning_rate
from offbeat.models import Policy, is_out_of_memory, micro_batch_tokens
from offbeat.models.memory import RECOMPUTE_ABOVE
from offbeat.models.policy import HiddenStates, model_inputs
from offbeat.records import TrainSample

log = logging.getLogger("offbeat")
T = TypeVar("T")

# What a pass with no targets runs on. Learners that share a model must all make the same number of passes.
_FILLER = TrainSample([0], [0])


@dataclass
class Update:
    loss: float = 0.0
    clipped_tokens: int = 0
    logprobs: list[list[float]] = field(default_factory=list)  # per target, before the update
    grad_norm: float = 0.0
    lr: float = 0.0

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class ReferenceStats:
    """At each of a target's tokens."""

    kl: list[float]  # from the starting model
    entropy: list[float]
    logprobs: list[float]


class Learner:
    def __init__(
        self, policy: Policy, method: Method, config: Config, on_pass: Callable[[], None] = lambda: None
    ) -> None:
        """`on_pass` is called before each micro-batch, and may raise to abandon the step."""
        self.policy, self.method, self.config, self.on_pass = policy, method, config, on_pass
        self.optimiser = Optimiser(policy.parameters, config.optim)
        self.max_tokens = micro_batch_tokens(config, policy.architecture)

    def step(self, targets: Sequence[TrainSample], step: int) -> Update:
        """A loss or gradient that is not finite leaves the weights and the optimiser as they were."""
        try:
            update = self.accumulate(targets)
            norm = self.optimiser.gradient_norm()
            update.grad_norm, update.lr = (
                float(norm),
                learning_rate(step, self.config.steps, self.config.optim),
            )
            if update.finite:
                self.optimiser.step(update.lr, norm)
                self.policy.cast()
            return update
        finally:
            self.policy.drop_gradients()  # the sampler can use the room

    def accumulate(self, targets: Sequence[TrainSample]) -> Update:
        """Leave the gradient of the targets' loss on the parameters."""
        reference = self.logprobs(targets, as_started=True) if self.method.algorithm.kl_coef else None

        def all_passes(batches: list[list[int]]) -> Update:
            self.policy.zero_gradients()
            update = Update(logprobs=[[] for _ in targets])
            for indices in batches:
                self._backward(indices, targets, reference, update)
            return update

        return self._within_memory(targets, all_passes)

    def _backward(
        self,
        indices: list[int],
        step_targets: Sequence[TrainSample],
        reference: list[list[float]] | None,
        update: Update,
    ) -> None:
        self.on_pass()
        targets = [step_targets[index] for index in indices] or [_FILLER]
        layout = Layout(self.policy, targets)
        with self.policy.recomputing() if self._should_recompute(targets) else contextlib.nullcontext():
            readout = self.policy.read(targets)
        constants = self._constants(targets, layout, readout)
        if reference is not None and indices:
            # Where there is no regulariser, exp(reference − logp) must not overflow into 0 · ∞.
            joined = layout.join([reference[index] for index in indices])
            constants["reference"] = joined.masked_fill(constants["scale"] == 0, -1e4)

        # Each chunk goes through the output layer and back at once; the rest of the model follows, in one go.
        logprobs, gradients = [], []
        for chunk in layout.chunks:
            states = readout.states[chunk].detach().requires_grad_()
            logits = layout.logits(readout, states, chunk)
            tokens = Tokens(
                logp=token_logprobs(logits, layout.ids[chunk]),
                entropy=entropy(logits.log_softmax(-1)) if self.method.algorithm.entropy_coef else None,
                **{name: values[chunk] for name, values in constants.items()},
            )
            del logits
            loss, clipped = self.method.loss(tokens)
            loss.backward()
            assert states.grad is not None
            gradients.append(states.grad)
            logprobs.append(tokens.logp.detach())
            update.loss += loss.item()
            update.clipped_tokens += int(clipped.sum())
        if readout.states.requires_grad:
            readout.states.backward(torch.cat(gradients))
        for index, values in zip(indices, layout.apart(torch.cat(logprobs)), strict=bool(indices)):
            update.logprobs[index] = values

    def _constants(
        self, targets: Sequence[TrainSample], layout: Layout, readout: HiddenStates
    ) -> dict[str, Tensor]:
        """The fields of `Tokens` that have no gradient."""
        constants = {
            "old": layout.join([t.old_logprobs or [0.0] * len(t.token_ids) for t in targets]),
            "advantage": layout.spread([t.advantage for t in targets]) * layout.counted,
            "scale": layout.spread([t.scale for t in targets]) * layout.counted,
            "likelihood": layout.spread([t.likelihood for t in targets]) * layout.counted,
        }
        if self.method.algorithm.ratio == "sequence":  # spans chunks, so the output layer runs once more
            log_ratios = ((layout.logprobs(readout) - constants["old"]) * layout.counted).split(
                layout.lengths
            )
            counts = layout.counted.split(layout.lengths)
            means = [float(r.sum() / n.sum().clamp(min=1)) for r, n in zip(log_ratios, counts, strict=True)]
            constants["sequence_log_ratio"] = layout.spread(means)
        return constants

    def _should_recompute(self, targets: Sequence[TrainSample]) -> bool:
        setting = self.config.optim.gradient_checkpointing
        if setting == "auto":
            return max(len(model_inputs(target)) for target in targets) > RECOMPUTE_ABOVE * self.max_tokens
        return setting

    def logprobs(self, targets: Sequence[TrainSample], as_started: bool = False) -> list[list[float]]:
        def measure(batch: list[TrainSample], layout: Layout) -> list[list[float]]:
            return layout.apart(layout.logprobs(self.policy.read(batch)))

        with self.policy.as_started() if as_started else contextlib.nullcontext():
            return self._for_each(targets, measure)

    def drift(self, targets: Sequence[TrainSample]) -> list[ReferenceStats]:
        def measure(batch: list[TrainSample], layout: Layout) -> list[ReferenceStats]:
            with self.policy.as_started():
                started = self.policy.read(batch)
            kls, entropies, logprobs = [], [], []
            for chunk, now in zip(layout.chunks, layout.distributions(self.policy.read(batch)), strict=True):
                with self.policy.as_started(only=self.policy.model.get_output_embeddings()):
                    reference = layout.logits(started, started.states[chunk], chunk).log_softmax(-1)
                kls.append(exact_kl(now, reference))
                entropies.append(entropy(now))
                logprobs.append(now.gather(1, layout.ids[chunk, None])[:, 0])
            return list(
                map(ReferenceStats, *(layout.apart(torch.cat(part)) for part in (kls, entropies, logprobs)))
            )

        return self._for_each(targets, measure)

    @torch.no_grad()
    def _for_each(
        self, targets: Sequence[TrainSample], measure: Callable[[list[TrainSample], Layout], list[T]]
    ) -> list[T]:
        """Measure a micro-batch at a time, and give the results in the targets' order."""

        def all_passes(batches: list[list[int]]) -> list[T]:
            found: dict[int, T] = {}
            for indices in batches:
                self.on_pass()
                batch = [targets[index] for index in indices] or [_FILLER]
                found.update(zip(indices, measure(batch, Layout(self.policy, batch)), strict=bool(indices)))
            return [found[index] for index in range(len(targets))]

        return self._within_memory(targets, all_passes)

    def _within_memory(self, targets: Sequence[TrainSample], work: Callable[[list[list[int]]], T]) -> T:
        """Do `work` on the targets' micro-batches, starting again with smaller ones when memory runs out."""
        while True:
            try:
                return work(micro_batches(self.policy, targets, self.max_tokens))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.policy.drop_gradients()
            if self.max_tokens == 1:
                raise RunError("Out of memory on a single sequence. Lower rollout.max_tokens, or use lora.")
            self.max_tokens //= 2
            log.warning(
                "Out of memory while learning; halving the micro-batch to %d tokens.", self.max_tokens
            )

    def tensors(self) -> dict[str, Mapping[str, Tensor]]:
        return {"weights": self.policy.parameters, "optimiser": self.optimiser.state()}

    def restored(self) -> None:
        self.policy.cast()

    def save_model(self, folder: Path) -> None:
        self.policy.save(folder)
