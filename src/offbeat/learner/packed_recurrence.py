"""Runs recurrent layers over packed sequences. A completion starts from its prompt's state, and a prompt from zero."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from offbeat.learner.packing import PackedSequences
from offbeat.models.recurrence import DeltaInputs, Forest, convolve, delta_rule


class PackedRecurrence:
    def __init__(self, packed: PackedSequences, device: torch.device) -> None:
        parents = np.full(len(packed.ids), -1)
        for path in packed.paths:
            parents[path.places[1:]] = path.places[:-1]
        self.forest = Forest(parents, device)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        width = weight.shape[1]
        padded = torch.nn.functional.pad(inputs, (0, 0, width - 1, 0))
        return convolve(
            [*(padded.index_select(0, tap) for tap in self.forest.taps(width)[:-1]), inputs], weight
        )

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        # Its chunks' states would take more room than all else in the layer, so they are computed again.
        return checkpoint(
            lambda *parts: delta_rule(DeltaInputs(*parts), self.forest), *inputs, use_reentrant=False
        )
