"""Computes log-probs from a model's states, a chunk at a time, so that tokens × vocabulary is never held."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from offbeat import kernels
from offbeat.algorithms import Top
from offbeat.kernels import compiled
from offbeat.learner.packing import split
from offbeat.learner.policy import HiddenStates, PolicyModel, own_tokens
from offbeat.models.grammars import keep_allowed, replay
from offbeat.models.hardware import upload
from offbeat.models.memory import LOGITS_PER_CHUNK
from offbeat.samples import PerToken, TrainSample, written

T = TypeVar("T")


def micro_batches(policy: PolicyModel, samples: Sequence[TrainSample], max_tokens: int) -> list[list[int]]:
    """Split the samples, by index, into passes."""
    sequences = list(map(policy.model.keys, samples))
    if policy.tuned:
        return split(sequences, max_tokens)
    size = max(max_tokens // max(map(len, sequences), default=1), 1)
    return [list(range(len(samples)))[start : start + size] for start in range(0, len(samples), size)]


def _end_to_end(samples: Sequence[TrainSample], records: Sequence[list[T] | None]) -> list[Any]:
    """Join what the sampler recorded at each of the model's own tokens, unless it recorded nothing at all."""
    pairs = zip(samples, records, strict=True) if any(records) else ()
    return [
        own for one, record in pairs for own in written(record or [[]] * len(one.token_ids), one.loss_mask)
    ]


class MicroBatch:
    """Holds one pass's samples, with the model's own tokens end to end, in chunks for the output layer."""

    def __init__(self, policy: PolicyModel, samples: Sequence[TrainSample]) -> None:
        self.samples, self.device, self.fused = samples, policy.model.device, policy.fused
        self._own, self._all_lengths = own_tokens(samples), [len(sample.token_ids) for sample in samples]
        self.lengths = [len(written(sample.token_ids, sample.loss_mask)) for sample in samples]
        ids = np.concatenate([sample.token_ids for sample in samples], dtype=np.int64)
        self.ids = torch.from_numpy(ids[self._own]).to(self.device)
        self._candidates = _end_to_end(samples, [one.candidates for one in samples])
        self._top_logprobs = _end_to_end(samples, [one.top_logprobs for one in samples])
        self._allowed = _end_to_end(samples, [replay(policy.model, one) for one in samples])
        self.temperatures = self.by_token([sample.temperature for sample in samples])
        self._rescaled = any(sample.temperature != 1 for sample in samples)
        width = policy.model.architecture.vocab_size
        # Each chunk adds to the whole output layer's gradient, so on a CPU none may be thin.
        if self.device.type == "cpu":
            width = min(width, 100_000)
        count = -(-len(self.ids) * width // LOGITS_PER_CHUNK[self.device.type])
        size = -(-len(self.ids) // count)
        self.chunks = [slice(start, start + size) for start in range(0, len(self.ids), size)]

    def by_token(self, values: Sequence[PerToken]) -> Tensor:
        """Turn each sample's value, or list of values, into a tensor of shape [tokens]."""
        parts = [np.full(size, one, np.float32) for one, size in zip(values, self._all_lengths, strict=True)]
        return torch.from_numpy(np.concatenate(parts)[self._own]).to(self.device)

    def by_sample(self, values: Tensor) -> list[list[float]]:
        """Give each sample a value for each of its tokens, with 0 where the model did not write."""
        every = torch.zeros(len(self._own)).masked_scatter_(torch.from_numpy(self._own), values.float().cpu())
        return [part.tolist() for part in every.split(self._all_lengths)]

    def logits(self, hidden: HiddenStates, states: Tensor, chunk: slice) -> Tensor:
        """Compute a chunk's logits at the sampling temperature. Equal states pass the output layer once."""
        places = np.arange(len(states)) if hidden.places is None else hidden.places[chunk]
        _, firsts, repeats = np.unique(places, return_index=True, return_inverse=True)
        if len(firsts) > 0.8 * len(places):  # copying the logits would cost more than it saves
            logits = hidden.logits(states)
        else:
            distinct, spread = upload(self.device, firsts, repeats)
            logits = hidden.logits(states.index_select(0, distinct)).index_select(0, spread)
        return logits / self.temperatures[chunk, None] if self._rescaled else logits

    def pick(self, logits: Tensor, chunk: slice) -> Tensor:
        """Give the log-probs of a chunk's tokens. Each is normalised over the tokens that could have been drawn."""
        if masked := any(self._allowed[chunk]):
            logits = keep_allowed(logits, self._allowed[chunk], also=self.ids[chunk])
        if not any(candidates := self._candidates[chunk]):
            return token_logprobs(logits, self.ids[chunk], self.fused and not masked)
        width = max(map(len, candidates))
        padded = torch.tensor([own + [-1] * (width - len(own)) for own in candidates], device=self.device)
        return truncated_logprobs(logits, self.ids[chunk], padded)

    def pick_with_top(self, logits: Tensor, chunk: slice, count: int) -> tuple[Tensor, Top | None]:
        """Give `pick`, and the log-probs of up to `count` tokens from the sampler's `top_logprobs` at each place."""
        recorded = [own[:count] for own in self._top_logprobs[chunk]]
        if not (width := max(map(len, recorded), default=0)):
            return self.pick(logits, chunk), None
        pairs = np.array([own + [(0, -np.inf)] * (width - len(own)) for own in recorded], np.float32)
        ids, old = torch.from_numpy(pairs).to(self.device).unbind(-1)  # fp32 holds any id below 2²⁴
        logits = logits.float()  # the two gradients below nearly cancel, which they would not in bf16
        chosen = logits.gather(1, torch.cat([self.ids[chunk, None], ids.long()], 1))
        logp = self.pick(logits, chunk)
        return logp, Top(logp[:, None] + (chosen[:, 1:] - chosen[:, :1]), old)

    def distributions(self, hidden: HiddenStates) -> Iterator[Tensor]:
        for chunk in self.chunks:
            yield self.logits(hidden, hidden.states[chunk], chunk).log_softmax(-1, dtype=torch.float32)

    @torch.no_grad()
    def logprobs(self, hidden: HiddenStates) -> Tensor:
        return torch.cat([self.pick(self.logits(hidden, hidden.states[c], c), c) for c in self.chunks])


def truncated_logprobs(logits: Tensor, ids: Tensor, candidates: Tensor) -> Tensor:
    """Normalise over each row's candidates, which are padded with −1, or for a row with none over every token.

    Probabilities (.5, .3, .2) with the candidates 0 and 1 give token 0 log(.625).
    """
    lacking = candidates[:, 0] < 0
    kept = logits.gather(1, candidates.clamp(min=0)).float()
    totals = kept.masked_fill((candidates < 0) & ~lacking[:, None], -torch.inf).logsumexp(-1)
    totals = totals.masked_scatter(lacking, logits[lacking].float().logsumexp(-1))
    return logits.gather(1, ids[:, None])[:, 0].float() - totals


class _TokenLogprobs(torch.autograd.Function):
    """Picks from a log-softmax, and builds the gradient, (one-hot − softmax) · g, in the saved buffer."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor) -> Tensor:
        ctx.distribution, ctx.ids = logits.log_softmax(-1), ids[:, None]
        return ctx.distribution.gather(1, ctx.ids)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        result, ctx.distribution = ctx.distribution, None
        return result.exp_().mul_(-gradient[:, None]).scatter_add_(1, ctx.ids, gradient[:, None]), None


def token_logprobs(logits: Tensor, ids: Tensor, fused: bool) -> Tensor:
    if fused and logits.is_cuda:
        return compiled.token_logprobs(logits, ids)
    if fused and kernels.on(logits.device):
        from offbeat.learner.fused import TokenLogprobs

        return TokenLogprobs.apply(logits, ids)
    return _TokenLogprobs.apply(logits.float(), ids)
