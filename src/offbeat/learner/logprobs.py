"""Log-probs from a model's states, a chunk at a time, so that tokens × vocabulary is never held."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.models import Policy
from offbeat.models.memory import LOGITS_PER_CHUNK
from offbeat.models.packing import split
from offbeat.models.policy import HiddenStates, model_inputs
from offbeat.records import TrainSample


def micro_batches(policy: Policy, targets: Sequence[TrainSample], max_tokens: int) -> list[list[int]]:
    """Indices of the targets for each pass."""
    sequences = [model_inputs(target) for target in targets]
    if policy.tuned:
        return split(sequences, max_tokens)
    size = max(max_tokens // max(map(len, sequences), default=1), 1)
    return [list(range(len(targets)))[start : start + size] for start in range(0, len(targets), size)]


class Layout:
    """A micro-batch's target tokens end to end, and the chunks in which the output layer takes them."""

    def __init__(self, policy: Policy, targets: Sequence[TrainSample]) -> None:
        self.device = policy.device
        self.lengths = [len(target.token_ids) for target in targets]
        self.ids = torch.tensor(
            [token for target in targets for token in target.token_ids], device=self.device
        )
        self.temperatures = self.spread([target.temperature for target in targets])
        self._rescaled = any(target.temperature != 1 for target in targets)
        self.counted = self.join([t.loss_mask or [True] * len(t.token_ids) for t in targets])
        count = -(-len(self.ids) * policy.architecture.vocab_size // LOGITS_PER_CHUNK[self.device.type])
        size = -(-len(self.ids) // count)
        self.chunks = [slice(start, start + size) for start in range(0, len(self.ids), size)]

    def spread(self, per_target: Sequence[float]) -> Tensor:
        return torch.from_numpy(np.repeat(np.array(per_target, dtype=np.float32), self.lengths)).to(
            self.device
        )

    def join(self, per_token: Sequence[Sequence[float]]) -> Tensor:
        return torch.from_numpy(np.concatenate(per_token, dtype=np.float32)).to(self.device)

    def apart(self, values: Tensor) -> list[list[float]]:
        return [part.tolist() for part in values.cpu().split(self.lengths)]

    def logits(self, readout: HiddenStates, states: Tensor, chunk: slice) -> Tensor:
        """At the sampling temperature."""
        logits = readout.logits(states)
        return logits / self.temperatures[chunk, None] if self._rescaled else logits

    def distributions(self, readout: HiddenStates) -> Iterator[Tensor]:
        for chunk in self.chunks:
            yield self.logits(readout, readout.states[chunk], chunk).log_softmax(-1)

    @torch.no_grad()
    def logprobs(self, readout: HiddenStates) -> Tensor:
        pairs = zip(self.chunks, self.distributions(readout), strict=True)
        return torch.cat([rows.gather(1, self.ids[chunk, None])[:, 0] for chunk, rows in pairs])


class _TokenLogprobs(torch.autograd.Function):
    """log_softmax and gather. The gradient, (one-hot − softmax) · g, is built in the buffer that is saved."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor) -> Tensor:
        ctx.distribution, ctx.ids = logits.log_softmax(-1), ids[:, None]
        return ctx.distribution.gather(1, ctx.ids)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        result, ctx.distribution = ctx.distribution, None
        return result.exp_().mul_(-gradient[:, None]).scatter_add_(1, ctx.ids, gradient[:, None]), None


def token_logprobs(logits: Tensor, ids: Tensor) -> Tensor:
    return _TokenLogprobs.apply(logits, ids)
