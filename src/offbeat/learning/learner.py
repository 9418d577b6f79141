"""One update from a list of targets. Micro-batches and chunks only add up, so they cannot change the result."""

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from offbeat.algorithms import Method, Tokens, entropy, exact_kl
from offbeat.config import Config
from offbeat.errors import RunError
from offbeat.learning.logprobs import Layout, micro_batches, token_logprobs
from offbeat.learning.optimiser import Optimiser, learning_rate
from offbeat.models import Policy, is_out_of_memory, micro_batch_tokens
from offbeat.models.memory import RECOMPUTE_ABOVE
from offbeat.models.policy import Readout, model_inputs
from offbeat.records import Target

log = logging.getLogger("offbeat")
T = TypeVar("T")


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
class Drift:
    """Means over some targets' positions."""

    kl: float  # from the starting model
    entropy: float
    logprobs: list[list[float]]


class Learner:
    def __init__(
        self, policy: Policy, method: Method, config: Config, on_pass: Callable[[], None] = lambda: None
    ) -> None:
        """`on_pass` is called before each micro-batch, and may raise to abandon the step."""
        self.policy, self.method, self.config, self.on_pass = policy, method, config, on_pass
        self.optimiser = Optimiser(policy.parameters, config.optim)
        self.max_tokens = micro_batch_tokens(config, policy.architecture)

    def step(self, targets: Sequence[Target], step: int) -> Update:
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
            return update
        finally:
            self.optimiser.drop_gradients()  # the sampler can use the room

    def accumulate(self, targets: Sequence[Target]) -> Update:
        """Leave the gradient of the targets' loss on the parameters."""
        reference = None
        if self.method.algorithm.kl_coef:
            with self.policy.as_started():
                reference = self.logprobs(targets)

        def all_passes(batches: list[list[int]]) -> Update:
            self.optimiser.zero_gradients()
            update = Update(logprobs=[[] for _ in targets])
            for indices in batches:
                self._backward(indices, targets, reference, update)
            return update

        return self._within_memory(targets, all_passes)

    def _backward(
        self,
        indices: list[int],
        step_targets: Sequence[Target],
        reference: list[list[float]] | None,
        update: Update,
    ) -> None:
        self.on_pass()
        targets = [step_targets[index] for index in indices]
        layout = Layout(self.policy, targets)
        with self.policy.recomputing() if self._should_recompute(targets) else contextlib.nullcontext():
            readout = self.policy.read(targets)
        constants = self._constants(targets, layout, readout)
        if reference is not None:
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
        for index, values in zip(indices, layout.apart(torch.cat(logprobs)), strict=True):
            update.logprobs[index] = values

    def _constants(self, targets: Sequence[Target], layout: Layout, readout: Readout) -> dict[str, Tensor]:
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

    def _should_recompute(self, targets: Sequence[Target]) -> bool:
        setting = self.config.optim.gradient_checkpointing
        if setting == "auto":
            return max(len(model_inputs(target)) for target in targets) > RECOMPUTE_ABOVE * self.max_tokens
        return setting

    @torch.no_grad()
    def logprobs(self, targets: Sequence[Target]) -> list[list[float]]:
        def all_passes(batches: list[list[int]]) -> list[list[float]]:
            found: dict[int, list[float]] = {}
            for indices in batches:
                self.on_pass()
                batch = [targets[index] for index in indices]
                layout = Layout(self.policy, batch)
                found.update(
                    zip(indices, layout.apart(layout.logprobs(self.policy.read(batch))), strict=True)
                )
            return [found[index] for index in range(len(targets))]

        return self._within_memory(targets, all_passes)

    def _within_memory(self, targets: Sequence[Target], work: Callable[[list[list[int]]], T]) -> T:
        """Do `work` on the targets' micro-batches, starting again with smaller ones when memory runs out."""
        while True:
            try:
                return work(micro_batches(self.policy, targets, self.max_tokens))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.optimiser.drop_gradients()
            if self.max_tokens == 1:
                raise RunError("Out of memory on a single sequence. Lower rollout.max_tokens, or use lora.")
            self.max_tokens //= 2
            log.warning(
                "Out of memory while learning; halving the micro-batch to %d tokens.", self.max_tokens
            )

    @torch.no_grad()
    def drift(self, targets: Sequence[Target]) -> Drift:
        def all_passes(batches: list[list[int]]) -> Drift:
            kls, entropies = [], []
            found: dict[int, list[float]] = {}
            for indices in batches:
                self.on_pass()
                batch = [targets[index] for index in indices]
                layout, logprobs = Layout(self.policy, batch), []
                with self.policy.as_started():
                    started = self.policy.read(batch)
                pairs = zip(layout.chunks, layout.distributions(self.policy.read(batch)), strict=True)
                for chunk, current in pairs:
                    with self.policy.as_started(only=self.policy.model.get_output_embeddings()):
                        reference = layout.logits(started, started.states[chunk], chunk).log_softmax(-1)
                    kls.append(exact_kl(current, reference))
                    entropies.append(entropy(current))
                    logprobs.append(current.gather(1, layout.ids[chunk, None])[:, 0])
                found.update(zip(indices, layout.apart(torch.cat(logprobs)), strict=True))
            kl, mean_entropy = (float(torch.cat(values).mean()) for values in (kls, entropies))
            return Drift(max(kl, 0.0), mean_entropy, [found[index] for index in range(len(targets))])

        return self._within_memory(targets, all_passes)
