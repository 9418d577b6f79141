"""Computes a prefix once for all the passes that begin with it, as they do with a system message.

They read its keys and values as constants that collect a gradient, which then goes back through it in one go.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offbeat.learner.packing import shared_length
from offbeat.models.attention import Layer, Plan


def runs(openings: Sequence[list[int]], cost: int) -> list[tuple[list[int], int]]:
    """Cut passes, given what each opens with, into the runs that save most, as (prefix to keep, number of passes).

    A prefix's own pass costs as much as `cost` tokens. At 1, [5, 6, 7], [5, 6, 8], [9] give ([5, 6], 2), ([], 1).
    """
    shared = np.array([shared_length(*pair) for pair in itertools.pairwise(openings)], int)
    # From each pass on, these are the most tokens that can be saved, and the run with which that begins.
    saved, first = np.zeros(len(openings) + 1, int), {}
    for start in reversed(range(len(openings))):
        lengths = np.r_[
            0, np.minimum.accumulate(shared[start:])
        ]  # of the prefix, by how many more passes join
        totals = np.maximum(lengths * np.arange(len(lengths)) - cost, 0) + saved[start + 1 :]
        more = int(totals.argmax())
        saved[start], first[start] = totals[more], (openings[start][: lengths[more]], more + 1)
    found, start = [], 0
    while start < len(openings):
        found.append(first[start])
        start += first[start][1]
    return found


def common_prefix(sequences: Sequence[list[int]]) -> list[int]:
    return sequences[0][: shared_length(min(sequences), max(sequences))]


class KeptPrefix:
    """This is the plan of a prefix's own pass, and afterwards holds each layer's keys and values."""

    def __init__(self, length: int, plan: Plan) -> None:
        self.length, self._plan = length, plan
        self._computed: dict[int, tuple[Tensor, Tensor]] = {}
        self.constants: dict[int, list[Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.index not in self.constants:  # some layers read another's keys, and recomputing calls again
            self._computed[layer.index] = key, value
            # They are fp32, since bf16 could not add up the gradients of many passes.
            self.constants[layer.index] = [
                one.detach().float().requires_grad_(one.requires_grad) for one in (key, value)
            ]
        return self._plan.attend(layer, query, key, value)

    def backward(self) -> None:
        """Take the gradient that the later passes left on the keys and values back through the prefix."""
        pairs = [
            (computed, constant.grad.to(computed.dtype))
            for index, constants in self.constants.items()
            for computed, constant in zip(self._computed.pop(index), constants, strict=True)
            if constant.grad is not None
        ]
        if pairs:
            outputs, gradients = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, gradients)


@dataclass
class AfterPrefix:
    """This is the plan of a pass that leaves a kept prefix out. `plan` is for the whole, with the prefix."""

    prefix: KeptPrefix
    plan: Plan

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (keys, values), length = self.prefix.constants[layer.index], self.prefix.length
        query = torch.nn.functional.pad(query, (0, 0, 0, 0, length, 0))
        key, value = torch.cat([keys.to(key.dtype), key]), torch.cat([values.to(value.dtype), value])
        return self.plan.attend(layer, query, key, value)[length:]
