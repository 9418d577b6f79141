"""Implements the learner in one process. Micro-batches and chunks only add up, so their sizes change no result."""

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from offbeat.algorithms import Loss, Tokens, entropy, exact_kl
from offbeat.config import LearnerSettings
from offbeat.config.schema import Optim, Speed
from offbeat.errors import RunError
from offbeat.learner.interface import LossOutput, ReferenceStats, StepOutput
from offbeat.learner.logprobs import MicroBatch, micro_batches
from offbeat.learner.optimiser import Optimiser
from offbeat.learner.policy import HiddenStates, PolicyModel
from offbeat.learner.prefix import KeptPrefix, common_prefix, runs
from offbeat.learner.reference import ReferenceModel
from offbeat.learner.self_check import require_gradient, try_tuned_path
from offbeat.models import LanguageModel, retry_smaller
from offbeat.models.hardware import repeatable
from offbeat.models.memory import RECOMPUTE_ABOVE, count_weights, size_passes
from offbeat.models.self_check import trial_samples, try_gpu_paths, warn_of_plain_path
from offbeat.runs import checkpoints
from offbeat.runs.writing import Writing
from offbeat.samples import TrainSample

log = logging.getLogger("offbeat")
T = TypeVar("T")

# A pass with no samples runs on this, since learners that share a model must all make the same number of passes.
_FILLER = TrainSample([0], [0], weight=0.0)


class _Call(NamedTuple):
    """These are the inputs of one `forward_backward`."""

    samples: Sequence[TrainSample]
    loss: Loss
    reference: list[list[float]] | None  # the reference model's log-probs, if the loss has a KL term


class LocalLearner:
    """This is the `Learner` that works in this process. A cluster's workers each hold one."""

    policy_type = PolicyModel
    _read, _write = staticmethod(checkpoints.read_into), staticmethod(checkpoints.write_whole)

    def __init__(
        self, model: LanguageModel, settings: LearnerSettings, on_pass: Callable[[], None] = lambda: None
    ) -> None:
        """`on_pass` is called before each micro-batch, and may raise to abandon the call."""
        self.settings, self.on_pass, self.on_wait = settings, on_pass, lambda: None
        if settings.reference:
            self.reference = ReferenceModel(model, self.policy_type)
        self.policy = self.policy_type(model)
        self.optimiser = Optimiser(self.policy.parameters, settings.optim)
        self.max_tokens, self._recompute = size_passes(
            model.settings, settings, model.architecture, count_weights(model)
        )
        self._calls: list[_Call] = []  # since the last step
        self._loss = 0.0  # their sum
        self._writing: Writing | None = None
        self.frozen: dict[str, LocalLearner] = {}  # by role; each has nothing to train, and only scores

    def add_frozen(self, role: str, model: LanguageModel) -> None:
        """Keep a model that is not trainable, for `frozen_logprobs`."""
        optim = Optim(micro_batch_tokens=self.settings.optim.micro_batch_tokens)
        settings = dataclasses.replace(self.settings, optim=optim, reference=False)
        self.frozen[role] = LocalLearner(model, settings, self.on_pass)
        self.frozen[role].tune()

    def tune(self, allowed: bool = True) -> bool:
        """Take the tuned path if it is allowed and passes the start-up check, and say whether it was taken."""
        policy, gpu = self.policy, self.policy.model.device.type == "cuda"
        speed = dataclasses.replace(self.settings.speed, cuda_graphs=False)  # they are the sampler's

        def trial(paths: Speed) -> str | None:
            policy.gpu_kernels, policy.compiled = gpu and paths.varlen_attention, gpu and paths.compile
            return try_tuned_path(policy)

        reason = (
            try_gpu_paths("Learning", policy.model, speed, trial)
            if allowed and speed.path == "auto"
            else None
        )
        if reason:
            warn_of_plain_path(reason)
        if not policy.tuned:
            require_gradient(policy)
        elif self.settings.reference:
            self.reference.policy.gpu_kernels, self.reference.policy.compiled = (
                policy.gpu_kernels,
                policy.compiled,
            )
            with self.reference.in_use():
                self.reference.policy.tune()
        if (
            policy.tuned and policy.compiled
        ):  # passes without a gradient must not compile for the data's sizes
            for reference in (False, True)[: 1 + self.settings.reference]:
                self.logprobs(trial_samples(policy.model), reference)
        return policy.tuned

    def forward_backward(self, samples: Sequence[TrainSample], loss: Loss) -> LossOutput:
        call = _Call(samples, loss, self.logprobs(samples, reference=True) if loss.kl_coef else None)

        def attempt() -> LossOutput:
            # An attempt that breaks off leaves a part of its gradient, so all is dropped and computed again.
            if not self.policy.has_gradients:
                self.policy.zero_gradients()
                for earlier in self._calls:
                    self._add_gradient(earlier)
            return self._add_gradient(call)

        try:
            with torch.enable_grad(), repeatable(self.policy.model.device):
                output = self._within_memory(attempt)
        except BaseException:
            self.policy.drop_gradients()
            raise
        self._calls.append(call)
        self._loss += output.loss
        return output

    def optim_step(self, lr: float) -> StepOutput:
        if not self.policy.has_gradients:
            self.forward_backward([], Loss())
        try:
            norm = self.optimiser.gradient_norm()
            finite = math.isfinite(self._loss) and math.isfinite(norm)
            if finite:
                if self._writing:
                    self._writing.let_go()
                self.optimiser.step(lr, norm)
                self.policy.cast()
            return StepOutput(float(norm), skipped=not finite)
        finally:
            self.zero_grad()

    def zero_grad(self) -> None:
        """Forget the calls since the last step, and free their gradient's memory for the sampler."""
        self.policy.drop_gradients()
        self._calls, self._loss = [], 0.0

    def _add_gradient(self, call: _Call) -> LossOutput:
        output = LossOutput(logprobs=[[] for _ in call.samples])
        rows = self._split(call.samples)
        passes = self._passes(call.samples, rows)
        for ids, count in self._shared_prefixes(call.samples, rows):
            with self._recomputing_if_long(len(ids)):
                prefix = self.policy.keep_prefix(ids) if ids else None
            for indices, batch in itertools.islice(passes, count):
                reference = call.reference and [call.reference[index] for index in indices]
                logprobs = self._backward(batch, prefix, call.loss if indices else Loss(), reference, output)
                for index, values in zip(indices, batch.by_sample(logprobs), strict=bool(indices)):
                    output.logprobs[index] = values
            if prefix:
                prefix.backward()
        return output

    def _shared_prefixes(
        self, samples: Sequence[TrainSample], rows: list[list[int]]
    ) -> list[tuple[list[int], int]]:
        """Find the prefixes that save enough to be worth a pass of their own, each with its number of rows."""
        if not self.policy.can_keep_prefix:
            return [([], len(rows))]
        # A prompt's last token stays with the completions, since its state predicts their first tokens.
        openings = [common_prefix([samples[index].prompt_ids[:-1] for index in row]) for row in rows]
        return runs(openings, self.max_tokens // 8)

    def _backward(
        self,
        batch: MicroBatch,
        prefix: KeptPrefix | None,
        loss: Loss,
        reference: list[list[float]] | None,
        output: LossOutput,
    ) -> Tensor:
        """Add one micro-batch's gradient to the parameters and its loss to `output`, and return its log-probs."""
        with self._recomputing_if_long(max(len(sample.input_ids) for sample in batch.samples)):
            hidden = self.policy.forward(batch.samples, prefix)
        constants = _constants(batch, hidden, loss, reference)

        # Each chunk goes through the output layer and back at once; the rest of the model follows, in one go.
        logprobs, gradients, losses, clips = [], [], [], []
        for chunk in batch.chunks:
            states = hidden.states[chunk].detach().requires_grad_()
            logits = batch.logits(hidden, states, chunk)
            logp, top = batch.pick_with_top(logits, chunk, loss.score_centering)
            tokens = Tokens(
                logp=logp,
                top=top,
                entropy=entropy(logits.float().log_softmax(-1)) if loss.entropy_coef else None,
                **{name: values[chunk] for name, values in constants.items()},
            )
            del logits
            value, clipped = loss(tokens)
            value.backward()
            assert states.grad is not None
            gradients.append(states.grad)
            logprobs.append(logp.detach())
            losses.append(value.detach())
            clips.append(clipped.sum())
        if hidden.states.requires_grad:
            hidden.states.backward(torch.cat(gradients))
        for part in torch.stack(losses).tolist():  # read only now, so that a GPU never waits for the host
            output.loss += part
        output.clipped_tokens += int(torch.stack(clips).sum())
        return torch.cat(logprobs)

    def _recomputing_if_long(self, tokens: int) -> contextlib.AbstractContextManager[None]:
        wanted = tokens > RECOMPUTE_ABOVE * self.max_tokens if self._recompute == "auto" else self._recompute
        return self.policy.recomputing() if wanted else contextlib.nullcontext()

    def logprobs(self, samples: Sequence[TrainSample], reference: bool = False) -> list[list[float]]:
        policy = self.reference.policy if reference else self.policy
        with self.reference.in_use() if reference else contextlib.nullcontext():
            return self._for_each(
                samples, lambda batch: batch.by_sample(batch.logprobs(policy.forward(batch.samples)))
            )

    def frozen_logprobs(self, samples: Sequence[TrainSample], role: str) -> list[list[float]]:
        return self.frozen[role].logprobs(samples)

    def reference_stats(self, samples: Sequence[TrainSample]) -> list[ReferenceStats]:
        def measure(batch: MicroBatch) -> list[ReferenceStats]:
            models = self.policy, self.reference.policy
            sides = (batch.distributions(model.forward(batch.samples)) for model in models)
            parts = [
                torch.stack([exact_kl(now, then), entropy(now), batch.pick(now, chunk)])
                for chunk, now, then in zip(batch.chunks, *sides, strict=True)
            ]
            return list(map(ReferenceStats, *map(batch.by_sample, torch.cat(parts, 1))))

        with self.reference.in_use():
            return self._for_each(samples, measure)

    @torch.no_grad()
    def _for_each(self, samples: Sequence[TrainSample], measure: Callable[[MicroBatch], list[T]]) -> list[T]:
        """Measure a micro-batch at a time, and give the results in the samples' order."""

        def attempt() -> list[T]:
            found: dict[int, T] = {}
            for indices, batch in self._passes(samples, self._split(samples)):
                found.update(zip(indices, measure(batch), strict=bool(indices)))
            return [found[index] for index in range(len(samples))]

        return self._within_memory(attempt)

    def _passes(
        self, samples: Sequence[TrainSample], rows: list[list[int]]
    ) -> Iterator[tuple[list[int], MicroBatch]]:
        for indices in rows:
            self.on_pass()
            yield indices, MicroBatch(self.policy, [samples[index] for index in indices] or [_FILLER])

    def _split(self, samples: Sequence[TrainSample]) -> list[list[int]]:
        return micro_batches(self.policy, samples, self.max_tokens)

    def _within_memory(self, attempt: Callable[[], T]) -> T:
        """Attempt some work again, with smaller micro-batches, for as long as memory runs out."""
        return retry_smaller(attempt, self._shrink)

    def _shrink(self) -> None:
        self.policy.drop_gradients()
        if self.max_tokens == 1:
            raise RunError("Out of memory on a single sequence. Lower rollout.max_tokens, or use lora.")
        self.max_tokens //= 2
        log.warning("Out of memory while learning; halving the micro-batch to %d tokens.", self.max_tokens)

    def weights(self, reference: bool = False, merged: bool = False) -> Any:
        return (self.reference.policy if reference else self.policy).model.weights(merged)

    def tensors(self) -> Mapping[str, Mapping[str, Any]]:
        return {"weights": self.policy.parameters, "optimiser": self.optimiser.state}

    def save(self, folder: Path) -> Writing:
        self._writing = self._write(folder, self.tensors())
        return self._writing

    def load(self, folder: Path, only_weights: bool = False) -> None:
        self._read(folder, {"weights": self.policy.parameters} if only_weights else self.tensors())
        self.policy.cast()

    def save_model(self, folder: Path) -> None:
        self.policy.model.save(folder, dict(self.policy.parameters))


def _constants(
    batch: MicroBatch, hidden: HiddenStates, loss: Loss, reference: list[list[float]] | None
) -> dict[str, Tensor]:
    """Build the fields of `Tokens` that have no gradient."""
    samples = batch.samples
    constants = {
        "old": batch.by_token([one.old_logprobs or 0.0 for one in samples]),
        "advantage": batch.by_token([one.advantage for one in samples]),
        "weight": batch.by_token([0.0 if one.loss == "nll" else one.weight for one in samples]),
        "nll_weight": batch.by_token([one.weight if one.loss == "nll" else 0.0 for one in samples]),
    }
    if loss.sequence_ratio:  # it spans chunks, so the output layer runs once more
        log_ratios = (batch.logprobs(hidden) - constants["old"]).split(batch.lengths)
        constants["sequence_log_ratio"] = batch.by_token(torch.stack([x.mean() for x in log_ratios]).tolist())
    if loss.teacher_weight:
        constants["teacher"] = batch.by_token([one.teacher_logprobs or math.nan for one in samples])
    if reference:  # where there is no regulariser, exp(reference − logp) must not overflow into 0 · ∞
        constants["reference"] = batch.by_token(reference).masked_fill(constants["weight"] == 0, -1e4)
    return constants
