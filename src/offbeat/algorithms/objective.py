"""Defines the one loss that every method shares:

loss = Σ_tokens [ −A · weight(r) · mask(r, A) · logp + regulariser ] / N
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from offbeat.config import Algorithm

TokenFunction = Callable[[Tensor, Tensor], Tensor]  # of (ratio, advantage)


@dataclass(frozen=True)
class Tokens:
    """These are the loss's inputs, each of shape [tokens]. Only `logp` and `entropy` carry a gradient."""

    logp: Tensor
    old: Tensor  # under the weights that sampled them
    advantage: Tensor
    scale: Tensor  # 1 / N
    likelihood: Tensor  # the weight of a plain −logp, outside N
    sequence_log_ratio: Tensor | None = None  # the completion's mean of logp − old, where the method uses it
    reference: Tensor | None = None  # log-probs under the reference model, for `kl_coef`
    entropy: Tensor | None = None  # for `entropy_coef`


def ratio_of(tokens: Tokens) -> Tensor:
    """Compute r = exp(logp − old) with no gradient and the exponent clamped to ±20: 2 for ½ over ¼."""
    log_ratio = tokens.logp - tokens.old if tokens.sequence_log_ratio is None else tokens.sequence_log_ratio
    return log_ratio.detach().clamp(-20, 20).exp()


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
