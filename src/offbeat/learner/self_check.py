"""At start-up, compares a packed forward and backward pass with the model's own, kernels installed."""

import functools

import torch
from torch import Tensor

from offbeat.errors import InputError
from offbeat.learner.logprobs import token_logprobs
from offbeat.learner.policy import PolicyModel
from offbeat.models import gathered
from offbeat.models.hardware import repeatable
from offbeat.models.self_check import (
    TOLERANCE,
    fault_of,
    fixed_experts,
    is_rounding,
    relative_error,
    rounding_otherwise,
    trial_samples,
    why_not_tuned,
)

Trial = tuple[Tensor, list[Tensor]]  # the logits, and some of each parameter's gradient


def try_tuned_path(policy: PolicyModel) -> str | None:
    """Leave the policy on the tuned path if that gives the model's own numbers, and otherwise say why not."""
    model, tolerance = policy.model, TOLERANCE[policy.model.dtype]

    def compare() -> str | None:
        if reason := why_not_tuned(policy.model, lambda samples: policy.forward(samples).states):
            return reason
        expected = logits_and_gradient(policy)
        with policy.tune():
            logits, gradient = errors(logits_and_gradient(policy), expected)

        @functools.cache
        def noise() -> tuple[float, float]:
            with rounding_otherwise(model):
                return errors(logits_and_gradient(policy), expected)

        if not is_rounding(model, logits, tolerance, lambda: noise()[0]):
            return "the tuned one does not reproduce this model's logits"
        if not is_rounding(model, gradient, 4 * tolerance, lambda: noise()[1]):
            return "the tuned one does not reproduce this model's gradient"
        return None

    with fixed_experts(policy.model):
        reason = fault_of(compare)
    policy.release()
    policy.drop_gradients()
    if not reason:
        policy.tune()
    return reason


def require_gradient(policy: PolicyModel) -> None:
    """Refuse a model whose own backward pass fails, before anything is sampled for it."""

    def attempt() -> None:
        logits_and_gradient(policy)

    reason = fault_of(attempt)
    policy.release()
    policy.drop_gradients()
    if reason:
        raise InputError(
            f"The model {policy.model.name} cannot be trained, even on the plain path: {reason}."
        )


def errors(found: Trial, expected: Trial) -> tuple[float, float]:
    """Return the logits' relative error, and the one that nine in ten parameters' gradients stay under.

    The gradient through an attention sink is so ill-conditioned that in bf16 a few are mostly rounding.
    """
    if not expected[1]:  # a frozen model has no gradient
        return relative_error(found[0], expected[0]), 0.0
    sizes = torch.stack([gradient.norm() for gradient in expected[1]])
    gaps = torch.stack([(ours - theirs).norm() for ours, theirs in zip(found[1], expected[1], strict=True)])
    return relative_error(found[0], expected[0]), float((gaps / (sizes + 1e-3 * sizes.mean())).quantile(0.9))


@torch.enable_grad()
def logits_and_gradient(policy: PolicyModel) -> Trial:
    """Run a trial pass. The gradient is a few thousand entries of each parameter, so that two fit in memory."""
    samples = trial_samples(policy.model)
    policy.zero_gradients()
    with repeatable(policy.model.device):  # as in training, since torch compiles again when this changes
        hidden = policy.forward(samples)
        logits = hidden.logits(hidden.states)
        ids = torch.tensor([token for sample in samples for token in sample.token_ids], device=logits.device)
        logprobs = token_logprobs(logits, ids, policy.fused)
        if policy.parameters:
            logprobs.mean().backward()
    gradients = (gathered(p.grad).flatten() for p in policy.parameters.values() if p.grad is not None)
    return logits.detach().float(), [values[:: len(values) // 4099 + 1].clone() for values in gradients]
