"""These functions turn a group's rewards into float64 advantages. Worked values are for rewards [1, 0, 0, 0]."""

import random

import torch
from torch import Tensor


def centred(rewards: Tensor) -> Tensor:
    """Returns R − mean(R): 0.75, −0.25, −0.25, −0.25."""
    # The mean of seven 0.9s is not 0.9, and standardising would blow that rounding error up.
    if (rewards == rewards[0]).all():
        return torch.zeros_like(rewards)
    return rewards - rewards.mean()


def over_std(advantages: Tensor, sample_std: bool, eps: float) -> Tensor:
    """Returns A / (std(A) + eps), which for centred rewards is 1.7320, −0.5773, …"""
    if not advantages.any():
        return advantages
    return advantages / (advantages.std(correction=int(sample_std)) + eps)


def leave_one_out(rewards: Tensor) -> Tensor:
    """Returns each reward minus the mean of the others: 1, −0.3333, …"""
    return centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def red_weight(rewards: Tensor, tau: float) -> Tensor:
    """Returns a · exp(a / τ) with a = R − mean(R), without normalising it: 1.5878, −0.1947, …"""
    advantages = centred(rewards)
    return advantages * torch.exp(advantages / tau)


def red_drop(rewards: Tensor, seed: int) -> Tensor:
    """Drops negatives until they are no more than the positives, and centres the rest: 0.5, one −0.5, two 0."""
    advantages = centred(rewards)
    negatives = (advantages < 0).nonzero().flatten().tolist()
    surplus = max(len(negatives) - int((advantages > 0).sum()), 0)
    kept = torch.ones_like(rewards, dtype=torch.bool)
    kept[random.Random(seed).sample(negatives, surplus)] = False
    if not kept.any():  # rewards a rounding error apart, with no positive
        return torch.zeros_like(rewards)
    return torch.zeros_like(rewards).masked_scatter(kept, centred(rewards[kept]))
