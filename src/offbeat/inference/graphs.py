"""Replays decoding steps as CUDA graphs, which launch a step's many small kernels as one."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from offbeat.inference.kv_cache import StepTensors
from offbeat.inference.scheduler import Step


def padded(step: Step) -> Step:
    """Round a step's shape up to powers of two. The added sequences write to block 0 and slot 0."""
    rows, blocks = ((1 << (max(size, 8) - 1).bit_length()) - size for size in step.tables.shape)
    return dataclasses.replace(
        step,
        ids=np.pad(step.ids, (0, rows)),
        positions=np.pad(step.positions, (0, rows)),
        counts=np.pad(step.counts, (0, rows), constant_values=1),
        tables=np.pad(step.tables, ((0, rows), (0, blocks))),
        slots=np.pad(step.slots, (0, rows)),
    )


class Graphs:
    def __init__(self, forward: Callable[[Step, StepTensors], Tensor], device: torch.device) -> None:
        self.forward, self.device = forward, device
        self._recorded: dict[tuple[int, ...], tuple[StepTensors, Callable[[], Tensor]]] = {}
        self.clear = self._recorded.clear

    def replay(self, step: Step) -> Tensor:
        bucket = padded(step)
        inputs = StepTensors.of(bucket, self.device)
        if bucket.tables.shape not in self._recorded:
            # Recording runs the step once more, which must not advance any sequence's recurrent state.
            fixed = inputs._replace(slots=torch.zeros_like(inputs.slots))
            self._recorded[bucket.tables.shape] = fixed, record(lambda: self.forward(bucket, fixed))
        recorded_inputs, replay = self._recorded[bucket.tables.shape]
        for recorded, new in zip(recorded_inputs, inputs, strict=True):
            recorded.copy_(new)
        return replay()[: len(step.ids)].clone()


def record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture `step`. Running it twice is harmless, since it writes the same keys to the same places."""
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        step()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
