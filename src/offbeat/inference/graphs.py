"""Decoding as CUDA graphs: a step's thousand small kernels are recorded once and launched as one."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from offbeat.inference.cache import Extent
from offbeat.inference.runner import Runner, extent_of
from offbeat.models import Policy


def rounded_up(used: Extent, whole: Extent) -> Extent:
    """A graph has fixed shapes, so rows and length go up to a power of two, and the rest to the whole cache."""
    rows, length = (1 << (size - 1).bit_length() for size in (max(used.rows, 8), max(used.length, 128)))
    return dataclasses.replace(whole, rows=min(rows, whole.rows), length=min(length, whole.length))


class GraphRunner(Runner):
    def __init__(self, policy: Policy, extent: Extent) -> None:
        super().__init__(policy, extent)
        self._graphs: dict[Extent, tuple[tuple[Tensor, Tensor], Callable[[], Tensor]]] = {}

    def decode(self, table: np.ndarray) -> Tensor:
        used = rounded_up(extent_of(table), self.cache.extent)
        inputs = self.to_device(table, used)
        if used not in self._graphs:
            self._graphs[used] = inputs, record(lambda: self.forward(used, *inputs))
        recorded_inputs, replay = self._graphs[used]
        for recorded, new in zip(recorded_inputs, inputs, strict=True):
            recorded.copy_(new)
        return replay()[: table.shape[1]].clone()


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
