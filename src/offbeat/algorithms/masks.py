"""These functions decide which tokens count, and with what weight, from each token's ratio and advantage.

Worked values are for the default bounds at r = 0.3, 0.5, 0.9, 1.5, 3.5.
"""

import torch
from torch import Tensor


def one_side(ratio: Tensor, advantage: Tensor, eps_low: float, eps_high: float) -> Tensor:
    """Masks a token that has moved far in its advantage's direction. A > 0 gives 1 1 1 0 0; A < 0, 0 0 1 1 1."""
    return ((advantage >= 0) & (ratio <= 1 + eps_high)) | ((advantage <= 0) & (ratio >= 1 - eps_low))


def two_side(ratio: Tensor, advantage: Tensor, eps_low: float, eps_high: float) -> Tensor:
    """Masks a token that has moved far in either direction: 0 0 1 0 0."""
    return (ratio >= 1 - eps_low) & (ratio <= 1 + eps_high)


def ring(
    ratio: Tensor, advantage: Tensor, eps_low: float, eps_high: float, outer_low: float, outer_high: float
) -> Tensor:
    """Masks as `two_side` does, but keeps tokens very far the wrong way. A > 0 gives 1 0 1 0 0; A < 0, 0 0 1 0 1."""
    fell = (advantage >= 0) & (ratio <= 1 - outer_low)
    rose = (advantage <= 0) & (ratio >= 1 + outer_high)
    return two_side(ratio, advantage, eps_low, eps_high) | fell | rose


def one(ratio: Tensor, advantage: Tensor) -> Tensor:
    """Gives every token 1, for a method with no mask or no importance weight: 1 1 1 1 1."""
    return torch.ones_like(ratio)


def importance(ratio: Tensor, advantage: Tensor) -> Tensor:
    """Returns the ratio itself as the importance weight: 0.3 0.5 0.9 1.5 3.5."""
    return ratio


def capped_importance(ratio: Tensor, advantage: Tensor, eps_high: float) -> Tensor:
    """Returns min(r, 1 + eps_high) as the importance weight: 0.3 0.5 0.9 1.2 1.2."""
    return ratio.clamp(max=1 + eps_high)
