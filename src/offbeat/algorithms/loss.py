"""Defines the one loss that every method shares:

loss = Σ_tokens weight · [ −A · importance(r) · mask(r, A) · logp + regulariser ] − nll_weight · logp

A teacher adds teacher_weight · (its log-prob − logp) to each token's A, with no gradient through that.
Score centering takes from importance · mask · logp what the sampler would give it on average.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from offbeat.algorithms import masks

TokenFunction = Callable[[Tensor, Tensor], Tensor]  # of (ratio, advantage)

_LEAST_REST = 1e-6  # float32 cannot tell a smaller 1 − Σp from 0


@dataclass(frozen=True)
class Top:
    """These are the sampler's top log-probs, then and now, of shape [tokens, k]. Padding has an `old` of −∞."""

    logp: Tensor
    old: Tensor


@dataclass(frozen=True)
class Tokens:
    """These are the loss's inputs, each of shape [tokens]. Only `logp`, `entropy` and `top` carry a gradient."""

    logp: Tensor
    old: Tensor  # under the weights that sampled them
    advantage: Tensor
    weight: Tensor  # of the policy-gradient loss, such as 1 / N
    nll_weight: Tensor  # of a plain −logp
    sequence_log_ratio: Tensor | None = None  # the completion's mean of logp − old, where the method uses it
    reference: Tensor | None = None  # log-probs under the reference model, for `kl_coef`
    entropy: Tensor | None = None  # for `entropy_coef`
    top: Top | None = None  # for `score_centering`
    teacher: Tensor | None = None  # its log-probs, or NaN where it gave none, for `teacher_weight`


def ratio_of(tokens: Tokens) -> Tensor:
    """Compute r = exp(logp − old) with no gradient and the exponent clamped to ±20: 2 for ½ over ¼."""
    return _ratio(
        tokens.logp - tokens.old if tokens.sequence_log_ratio is None else tokens.sequence_log_ratio
    )


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.detach().clamp(-20, 20).exp()


def expected_score(top: Top, c: Callable[[Tensor], Tensor]) -> Tensor:
    """Give a term whose gradient is the mean of c(r) · ∇logp over the tokens that the sampler q might have drawn.

    Beyond its top tokens, q is taken to be ρ · p. That part of the mean needs no sum, since Σ p · ∇logp = 0.
    """
    logp = top.logp.masked_fill(padding := top.old == -torch.inf, 0.0)
    p, q = logp.detach().exp().masked_fill(padding, 0.0), top.old.exp()
    rest_of_p, rest_of_q = ((1 - one.sum(-1, keepdim=True)).clamp(min=_LEAST_REST) for one in (p, q))
    rho = rest_of_q / rest_of_p
    ratios = _ratio((logp - top.old).masked_fill(padding, 0.0))
    return ((q * c(ratios) - rho * c(1 / rho) * p) * logp).sum(-1)


def k3(logp: Tensor, reference: Tensor) -> Tensor:
    """Estimate the KL as exp(d) − d − 1 with d = reference − logp: 0.7183 at d = 1."""
    difference = reference - logp
    return torch.expm1(difference) - difference


@dataclass(frozen=True)
class Loss:
    """A loss turns tokens into the sum that the learner minimises. The defaults give REINFORCE."""

    importance: TokenFunction = masks.one  # the config's `algorithm.weight`
    mask: TokenFunction = masks.one
    sequence_ratio: bool = False
    drift_coef: float = 0.0
    likelihood_coef: float = 0.0
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    score_centering: int = 0
    teacher_weight: float = 0.0
    function: Callable[..., Tensor] | None = None  # f(logp, old, advantage) takes the place of the first term

    @property
    def needs_advantage(self) -> bool:
        """This is true when a token with no advantage has no gradient, and so need not be computed."""
        terms = self.function, self.drift_coef, self.likelihood_coef, self.kl_coef, self.entropy_coef
        return not (any(terms) or self.teacher_weight)

    def __call__(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and which of the tokens with an advantage the mask removed."""
        if tokens.teacher is not None:
            gap = (tokens.teacher - tokens.logp.detach()).masked_fill(tokens.teacher.isnan(), 0.0)
            tokens = replace(tokens, advantage=tokens.advantage + self.teacher_weight * gap)
        ratio = ratio_of(tokens)
        kept = self.mask(ratio, tokens.advantage)
        if self.function:
            policy = self.function(tokens.logp, tokens.old, tokens.advantage)
        else:
            policy = -tokens.advantage * self.importance(ratio, tokens.advantage) * kept * tokens.logp
        if tokens.top is not None:
            policy = policy + tokens.advantage * expected_score(
                tokens.top, partial(self._coefficient, tokens)
            )
        loss = tokens.weight * (policy + self._regulariser(tokens)) - tokens.nll_weight * tokens.logp
        return loss.sum(), (kept == 0) & (tokens.advantage != 0)

    def _regulariser(self, tokens: Tokens) -> Tensor:
        total = self.drift_coef * (tokens.logp - tokens.old) ** 2 - self.likelihood_coef * tokens.logp
        if tokens.reference is not None:
            total = total + self.kl_coef * k3(tokens.logp, tokens.reference)
        if tokens.entropy is not None:
            total = total - self.entropy_coef * tokens.entropy
        return total

    def _coefficient(self, tokens: Tokens, ratios: Tensor) -> Tensor:
        """Compute importance · mask for other tokens in each one's place. A sequence's ratio stands for theirs."""
        if tokens.sequence_log_ratio is not None:
            ratios = ratio_of(tokens)[:, None].expand_as(ratios)
        flat = ratios.flatten(), tokens.advantage.repeat_interleave(ratios.shape[1])
        return (self.importance(*flat) * self.mask(*flat)).view_as(ratios)


def entropy(log_distribution: Tensor) -> Tensor:
    """Compute each row's entropy: 0.6931 for two equal choices."""
    return -(log_distribution.exp() * _finite(log_distribution)).sum(-1)


def exact_kl(log_distribution: Tensor, log_reference: Tensor) -> Tensor:
    """Compute each row's KL(distribution ‖ reference): 0.1438 for (½, ½) from (¼, ¾)."""
    return (log_distribution.exp() * (_finite(log_distribution) - _finite(log_reference))).sum(-1)


def _finite(log_distribution: Tensor) -> Tensor:
    return log_distribution.clamp(min=-1e4)  # a token of probability 0 would give 0 · ∞
