"""Runs recurrent layers over packed sequences. A completion starts from its prompt's state, and a prompt from zero."""

import functools
import importlib.util

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from offbeat.learner.packing import PackedSequences
from offbeat.models.recurrence import DeltaInputs, Forest, convolve, delta_rule


class PackedRecurrence:
    def __init__(self, packed: PackedSequences, device: torch.device, narrow: bool = False) -> None:
        """With `narrow`, the delta rule runs in flash-linear-attention's bf16 kernels, if that is installed."""
        self.flash = narrow and _has_flash_linear_attention()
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
        if self.flash:
            return _flash_delta_rule(inputs, self.forest)
        # Its chunks' states would take more room than all else in the layer, so they are computed again.
        return checkpoint(
            lambda *parts: delta_rule(DeltaInputs(*parts), self.forest), *inputs, use_reentrant=False
        )


@functools.cache
def _has_flash_linear_attention() -> bool:
    return importlib.util.find_spec("fla") is not None


def _flash_delta_rule(inputs: DeltaInputs, forest: Forest) -> Tensor:
    """Its kernels take sequences end to end, so each level of the forest is one call, from the last one's states."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    parts = [*(part.bfloat16() for part in inputs[:3]), inputs.decay, inputs.rate.bfloat16()]
    (levels, places), states, outputs = forest.runs, None, []
    for tokens, bounds, parents in levels:
        output, states = chunk_gated_delta_rule(
            *(part.index_select(0, tokens)[None] for part in parts),
            scale=1.0,
            initial_state=None if states is None else states.index_select(0, parents),
            output_final_state=True,
            cu_seqlens=bounds,
        )
        outputs.append(output.squeeze(0))
    return torch.cat(outputs).index_select(0, places).float()
