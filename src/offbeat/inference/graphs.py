"""Replays decoding steps as CUDA graphs, which launch a step's many small kernels as one.

A graph holds addresses, so all graphs must be cleared whenever the cache, the states or the weights move.
"""

import contextlib
import dataclasses
import gc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offbeat.inference.kv_cache import StepTensors
from offbeat.inference.scheduler import Step
from offbeat.models.hardware import host_syncs


def bucket(size: int, least: int) -> int:
    """Round up to a power of two, or from 192 on to half-way between two: 9 gives 16, and 257 gives 384."""
    power = 1 << (max(size, least) - 1).bit_length()
    return power * 3 // 4 if power >= 256 and size <= power * 3 // 4 else power


def padded(step: Step, least_blocks: int) -> Step:
    """Round a step's shape up to its bucket. The added sequences write to block 0 and slot 0."""
    sequences, width = step.tables.shape
    rows, blocks = bucket(sequences, 8) - sequences, bucket(width, least_blocks) - width
    return dataclasses.replace(
        step,
        ids=np.pad(step.ids, (0, rows)),
        positions=np.pad(step.positions, (0, rows)),
        counts=np.pad(step.counts, (0, rows), constant_values=1),
        tables=np.pad(step.tables, ((0, rows), (0, blocks))),
        slots=np.pad(step.slots, (0, rows)),
    )


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: StepTensors
    output: Tensor


class Graphs:
    def __init__(
        self, forward: Callable[[Step, StepTensors], Tensor], device: torch.device, least_blocks: int
    ) -> None:
        """Block tables are padded to `least_blocks` at least, so that growing sequences stay in their bucket."""
        self.forward, self.device, self.least_blocks = forward, device, least_blocks
        self._recorded: dict[tuple[int, ...], _Recording] = {}
        self.clear = self._recorded.clear
        self._stream = torch.cuda.Stream()
        # All graphs work in the memory pool of the first, which is kept for that alone once it has been cleared.
        self._first: torch.cuda.CUDAGraph | None = None

    def run(self, step: Step) -> Tensor:
        """Run a decoding step. The next call may overwrite the result."""
        whole = padded(step, self.least_blocks)
        inputs = StepTensors.of(whole, self.device)
        if recording := self._recorded.get(whole.tables.shape):
            for fixed, new in zip(recording.inputs, inputs, strict=True):
                fixed.copy_(new)
            recording.graph.replay()
            return recording.output[: len(step.ids)]
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return self._run_and_record(whole, inputs)[: len(step.ids)]
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _run_and_record(self, step: Step, inputs: StepTensors) -> Tensor:
        """Run a bucket's first step for real, which also compiles and warms up. Recording it runs nothing."""
        # A model that waits for the device must raise here. Within a recording, it would leave CUDA in disorder.
        with contextlib.nullcontext() if self._first else host_syncs("error"):
            result = self.forward(step, inputs)
        free, total = torch.cuda.mem_get_info()
        if (
            free < total // 16
        ):  # while it records, torch cannot give back what the learner left in its allocator
            torch.cuda.empty_cache()
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting some other graph would end the recording
        try:
            # Other threads, such as a reward's, may go on using the GPU.
            graph.capture_begin(
                self._first.pool() if self._first else None, capture_error_mode="thread_local"
            )
            try:
                output = self.forward(step, inputs)
            finally:
                graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        self._first = self._first or graph
        self._recorded[step.tables.shape] = _Recording(graph, inputs, output)
        return result
