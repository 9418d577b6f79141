"""Keeps the states of recurrent layers, one slot for each row.

Slots are shared and found again as blocks are. Sequences that part start from one slot, and a prefix can be reused
only up to a block whose hash also names a slot.
"""

import numpy as np
import torch
from torch import Tensor

from offbeat.inference.blocks import BlockManager
from offbeat.models.hardware import upload
from offbeat.models.recurrence import DeltaInputs, Forest, convolve, delta_rule, delta_step


class SlotManager(BlockManager):
    """Hands out slots. No sequence holds more than one, so `capacity` sequences always fit. Slot 0 is none."""

    def share(self, blocks: list[int]) -> None:
        super().share([slot for slot in blocks if slot])

    def release(self, blocks: list[int], awaited: bool = False) -> None:
        super().release([slot for slot in blocks if slot], awaited)

    def longest(self, hashes: list[bytes]) -> tuple[int, int]:
        """Return how many of a prefix's blocks lead up to its last kept state, and that state's slot, or zeros."""
        for count in range(len(hashes), 0, -1):
            if slot := self._by_hash.get(hashes[count - 1]):
                return count, slot
        return 0, 0

    def keep(self, slot: int, name: bytes) -> None:
        """Let `longest` find a slot, which nobody may then write."""
        if slot not in self.hashes:
            self.hashes[slot] = name
            self._by_hash.setdefault(name, slot)

    def writable(self, slots: np.ndarray) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """Swap the slots that are shared, kept or 0 for new ones, and list the copies that fill those."""
        slots, copies = slots.copy(), []
        for index, slot in enumerate(slots.tolist()):
            if not self.is_writable(slot):
                self.release([slot])
                slots[index] = self.allocate()
                copies.append((slot, int(slots[index])))
        return slots, copies


class StateCache:
    """Each layer has its convolution's last inputs, and perhaps the delta rule's matrices, as [slots, …] in fp32."""

    def __init__(self) -> None:
        self.size = 0
        self._states: dict[tuple[int, str], Tensor] = {}

    def of(self, layer: int, kind: str, like: Tensor, *shape: int) -> Tensor:
        if (layer, kind) not in self._states:
            self._states[layer, kind] = like.new_zeros(self.size, *shape, dtype=torch.float32)
        return self._states[layer, kind]

    def grow(self, size: int) -> None:
        for name, old in self._states.items():
            self._states[name] = old.new_zeros(size, *old.shape[1:])
            self._states[name][: self.size] = old
        self.size = size

    def copy(self, copies: list[tuple[int, int]]) -> None:
        """Copy slots, reading all before writing any. Slot 0 stands for a sequence's start, and gives zeros."""
        if copies and (parts := list(self._states.values())):
            sources, targets = upload(parts[0].device, *np.array(copies, np.int64).T)
            for part in parts:
                part[0].zero_()  # a graph's padding writes there
                part.index_copy_(0, targets, part.index_select(0, sources))


class SlotRecurrence:
    """Advances the slots of a step's sequences with torch's own operations, on any device."""

    def __init__(self, cache: StateCache, slots: Tensor, counts: np.ndarray) -> None:
        self.cache, self.slots = cache, slots
        # Decoding sequences come first. They need nothing from the host, so a CUDA graph can hold them.
        self.decoding = int(np.argmax(np.r_[counts, 0] != 1))
        self.prefills = self.decoding < len(counts)
        if self.prefills:
            counts = counts[self.decoding :]
            ends, parents = counts.cumsum(), np.arange(counts.sum()) - 1
            parents[ends - counts] = -1 - np.arange(len(counts))
            self.forest, (self.lasts,) = Forest(parents, slots.device), upload(slots.device, ends - 1)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        (channels, width), first = weight.shape, self.decoding
        stored = self.cache.of(layer, "inputs", inputs, width - 1, channels)
        window = torch.cat([stored[self.slots[:first]], inputs[:first, None]], 1)
        stored[self.slots[:first]] = window[:, 1:]
        outputs = convolve(list(window.unbind(1)), weight)
        if not self.prefills:
            return outputs
        known = torch.cat([stored[self.slots[first:]].flatten(0, 1), inputs[first:]])
        taps = self.forest.taps(width)
        stored[self.slots[first:]] = known[taps[1:, self.lasts].T]
        return torch.cat([outputs, convolve([known[tap] for tap in taps], weight)])

    def matrices(self, layer: int, inputs: DeltaInputs) -> Tensor:
        return self.cache.of(layer, "matrices", inputs.key, *inputs.key.shape[1:], inputs.value.shape[2])

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        stored, first = self.matrices(layer, inputs), self.decoding
        states = stored[self.slots]
        outputs = delta_step(DeltaInputs(*(part[:first] for part in inputs)), states[:first])
        if self.prefills:
            rest = DeltaInputs(*(part[first:] for part in inputs))
            outputs = torch.cat([outputs, delta_rule(rest, self.forest, states[first:])])
        stored[self.slots] = states
        return outputs
