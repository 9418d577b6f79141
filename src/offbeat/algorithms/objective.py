"""Defines the one loss that every method shares:

loss = Σ_tokens [ −A · weight(r) · mask(r, A) · logp + regulariser ] / N

Score centering takes from weight · mask · logp what the sampler would give it on average.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from offbeat.config import Algorithm

TokenFunction = Callable[[Tensor, Tensor], Tensor]  # of (ratio, advantage)

_LEAST_REST = 1e-6  # float32 cannot tell a smaller 1 − Σp from 0


@dataclass(frozen=True)
class Top:
    """These are the log-probs of the sampler's likeliest tokens, of shape [tokens, k]. Padding has an `old` of −∞."""

    logp: Tensor
    old: Tensor


@dataclass(frozen=True)
class Tokens:
    """These are the loss's inputs, each of shape [tokens]. Only `logp`, `entropy` and `top` carry a gradient."""

    logp: Tensor
    old: Tensor  # under the weights that sampled them
    advantage: Tensor
    scale: Tensor  # 1 / N
    likelihood: Tensor  # the weight of a plain −logp, outside N
    sequence_log_ratio: Tensor | None = None  # the completion's mean of logp − old, where the method uses it
    reference: Tensor | None = None  # log-probs under the reference model, for `kl_coef`
    entropy: Tensor | None = None  # for `entropy_coef`
    top: Top | None = None  # for `score_centering`


def ratio_of(tokens: Tokens) -> Tensor:
    """Compute r = exp(logp − old) with no gradient and the exponent clamped to ±20: 2 for ½ over ¼."""
    return _ratio(
        tokens.logp - tokens.old if tokens.sequence_log_ratio is None else tokens.sequence_log_ratio
    )


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.detach().clamp(-20, 20).exp()


def expected_score(top: Top, c: Callable[[Tensor], Tensor]) -> Tensor:
    """Give a term whose gradient is the mean of c(r) · ∇logp over the tokens that the sampler q might have drawn.

    Beyond its likeliest tokens, q is taken to be ρ · p. That part of the mean needs no sum, since Σ p · ∇logp = 0.
    """
    logp = top.logp.masked_fill(padding := top.old == -torch.inf, 0.0)
    p, q = logp.detach().exp().masked_fill(padding, 0.0), top.old.exp()
    rest_of_p, rest_of_q = ((1 - one.sum(-1, keepdim=True)).clamp(min=_LEAST_REST) for one in (p, q))
    rho = rest_of_q / rest_of_p
    ratios = _ratio((logp - top.old).masked_fill(padding, 0.0))
    return ((q * c(ratios) - rho * c(1 / rho) * p) * logp).sum(-1)


def _coefficient(tokens: Tokens, weight: TokenFunction, mask: TokenFunction, ratios: Tensor) -> Tensor:
    """Compute weight · mask for other tokens in each one's place. A completion's ratio stands for theirs too."""
    if tokens.sequence_log_ratio is not None:
        ratios = ratio_of(tokens)[:, None].expand_as(ratios)
    flat = ratios.flatten(), tokens.advantage.repeat_interleave(ratios.shape[1])
    return (weight(*flat) * mask(*flat)).view_as(ratios)


def k3(logp: Tensor, reference: Tensor) -> Tensor:
    """Estimate the KL as exp(d) − d − 1 with d = reference − logp: 0.7183 at d = 1."""
    difference = reference - logp
    return torch.expm1(difference) - difference


def regulariser(tokens: Tokens, algorithm: Algorithm) -> Tensor:
    total = algorithm.drift_coef * (tokens.logp - tokens.old) ** 2 - algorithm.likelihood_coef * tokens.logp
    if tokens.reference is not None:
        total = total + algorithm.kl_coef * k3(tokens.logp, tokens.reference)
    if tokens.entropy is not None:
        total = total - algorithm.entropy_coef * tokens.entropy
    return total


def token_loss(
    tokens: Tokens, algorithm: Algorithm, weight: TokenFunction, mask: TokenFunction
) -> tuple[Tensor, Tensor]:
    """Return the summed loss, and which of the tokens with an advantage the mask removed."""
    ratio = ratio_of(tokens)
    kept = mask(ratio, tokens.advantage)
    policy = -tokens.advantage * weight(ratio, tokens.advantage) * kept * tokens.logp
    if tokens.top is not None:
        policy = policy + tokens.advantage * expected_score(
            tokens.top, partial(_coefficient, tokens, weight, mask)
        )
    loss = tokens.scale * (policy + regulariser(tokens, algorithm)) - tokens.likelihood * tokens.logp
    return loss.sum(), (kept == 0) & (tokens.advantage != 0)


def entropy(log_distribution: Tensor) -> Tensor:
    """Compute each row's entropy: 0.6931 for two equal choices."""
    return -(log_distribution.exp() * _finite(log_distribution)).sum(-1)


def exact_kl(log_distribution: Tensor, log_reference: Tensor) -> Tensor:
    """Compute each row's KL(distribution ‖ reference): 0.1438 for (½, ½) from (¼, ¾)."""
    return (log_distribution.exp() * (_finite(log_distribution) - _finite(log_reference))).sum(-1)


def _finite(log_distribution: Tensor) -> Tensor:
    return log_distribution.clamp(min=-1e4)  # a token of probability 0 would give 0 · ∞
