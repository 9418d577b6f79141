"""Keeps the reference model, which is the policy as it was before training."""

import contextlib

import torch

from offbeat.learner.policy import PolicyModel
from offbeat.models import LanguageModel, precision


class ReferenceModel:
    def __init__(self, model: LanguageModel, kind: type[PolicyModel] = PolicyModel) -> None:
        """Copy a model that no policy has taken yet. Weights that never learn stay shared with it."""
        frozen = model.frozen_copy()
        if model.dtype == torch.bfloat16:
            frozen.narrow_frozen()
        self.policy = kind(frozen)
        self._compact = []
        for name in model.trained if model.dtype == torch.float32 and kind is PolicyModel else ():
            weight = frozen.module.get_parameter(name)
            # Most published weights are exact in bf16, and so can wait in half the room.
            exact = torch.equal(half := weight.bfloat16(), weight)
            weight.data = half if exact else weight.clone()
            self._compact += [weight] * exact

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Widen the weights for a while, in the room that the gradients leave free."""
        return precision.holding({weight: weight.float() for weight in self._compact})
