"""Draw next tokens, and decide when a completion is over. Both samplers share this, so they draw alike."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from offbeat.errors import RunError
from offbeat.models import Policy
from offbeat.records import Request, Sample


def draw(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs, by inverting the CDF at uniforms in (0, 1]: no sort, one number per token.

    Logits [0, 1] at temperature 0.5 give token 1, with log-prob −0.1269, for any uniform above 0.1192.
    """
    greedy = temperatures == 0
    top, best = logits.max(-1, keepdim=True)
    scaled = (logits - top).div_(temperatures.masked_fill(greedy, 1.0)[:, None])
    cumulative = scaled.exp().cumsum_(-1)
    total = cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * total).clamp_(max=logits.shape[1] - 1)
    tokens = torch.where(greedy[:, None], best, drawn)
    return tokens[:, 0], (scaled.gather(1, tokens) - total.log())[:, 0]


class Draft:
    """A completion in progress, with its own stream of random numbers."""

    def __init__(self, request: Request, seed: int, policy: Policy) -> None:
        self.request = request
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.ended = False
        self._policy = policy
        self._random = np.random.default_rng(seed)

    @property
    def done(self) -> bool:
        return self.ended or len(self.token_ids) >= self.request.max_tokens

    def uniform(self) -> float:
        return 1.0 - self._random.random()

    def add(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.ended = token in self._policy.end_tokens or self._reached_stop()

    def _reached_stop(self) -> bool:
        if not self.request.stop:
            return False
        # A token holds at least a byte, and a tokenizer may drop the first one's leading space.
        reach = max(len(stop.encode()) for stop in self.request.stop) + 1
        tail = self._policy.tokenizer.decode(self.token_ids[-reach:])
        return any(stop in tail for stop in self.request.stop)

    def sample(self) -> Sample:
        return Sample(self.token_ids, self.logprobs, truncated=not self.ended)


def extend(drafts: Sequence[Draft], logits: Tensor) -> None:
    """Add one token to each draft, from its row of `logits`."""
    temperatures = logits.new_tensor([draft.request.temperature for draft in drafts])
    tokens, logprobs = draw(logits, temperatures, logits.new_tensor([draft.uniform() for draft in drafts]))
    if not logprobs.isfinite().all():
        raise RunError("The model's logits are not finite. Lower optim.lr, or try dtype=float32.")
    for draft, token, logprob in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
        draft.add(token, logprob)
