"""The key-value cache, and attention over it. A prompt is stored once, however many completions follow it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from offbeat.models.attention import Layer, Plan


@dataclass(frozen=True)
class Extent:
    """The size of a cache, or of the corner of it that a step uses."""

    slots: int  # prompts
    prompt_length: int
    seats: int  # completions per prompt
    rows: int  # completions
    length: int

    @property
    def tokens(self) -> int:
        return self.slots * self.prompt_length + self.rows * self.length


class Cache:
    """Per layer: prompts [2, slots, heads, length, size] and completions [2, rows, heads, length, size]."""

    def __init__(self, extent: Extent) -> None:
        self.extent = extent
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def layer(self, index: int, like: Tensor) -> tuple[Tensor, Tensor]:
        if index not in self.layers:  # allocated once, on first sight of the layer's heads
            _, heads, size = like.shape
            self.layers[index] = (
                like.new_zeros(2, self.extent.slots, heads, self.extent.prompt_length, size),
                like.new_zeros(2, self.extent.rows, heads, self.extent.length, size),
            )
        return self.layers[index]

    def move_rows(self, sources: Tensor, targets: Tensor, length: int) -> None:
        for _, completions in self.layers.values():
            completions[:, targets, :, :length] = completions[:, sources, :, :length]


@dataclass(frozen=True)
class PrefillPlan:
    """Attends over a packed row of prompts, and files their keys and values."""

    row_plan: Plan
    cache: Cache
    places: Tensor  # [prompt tokens]: each one's place in the row, its slot and its position
    slots: Tensor
    positions: Tensor

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prompts, _ = self.cache.layer(layer.index, key)
        prompts[0][self.slots, :, self.positions] = key[self.places]
        prompts[1][self.slots, :, self.positions] = value[self.places]
        return self.row_plan.attend(layer, query, key, value)


class DecodePlan:
    """One new token per row. It attends to its prompt and to its own past apart, and the two are merged.

    All of a prompt's completions meet that prompt in one product. No value here goes to the host, so a
    CUDA graph can replay it.
    """

    def __init__(
        self,
        cache: Cache,
        used: Extent,
        written: Tensor,
        prompt_lengths: Tensor,
        seats: Tensor,
        sitters: Tensor,
    ) -> None:
        """Per row: tokens cached, its prompt's length, and its seat. `sitters` [slots · seats]: each seat's row."""
        self.cache, self.used = cache, used
        self.written, self.prompt_lengths, self.seats, self.sitters = written, prompt_lengths, seats, sitters
        self.rows = torch.arange(used.rows, device=written.device)
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}

    def _mask(self, window: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if window not in self._masks:
            written, prompt_lengths = (
                self.written[:, None, None, None],
                self.prompt_lengths[:, None, None, None],
            )
            in_prompt = torch.arange(self.used.prompt_length, device=written.device)
            in_own = torch.arange(self.used.length, device=written.device)
            hidden_prompt, hidden_own = in_prompt >= prompt_lengths, in_own > written
            if window is not None:
                hidden_prompt = hidden_prompt | (prompt_lengths + written - in_prompt >= window)
                hidden_own = hidden_own | (written - in_own >= window)
            self._masks[window] = _additive(hidden_prompt, dtype), _additive(hidden_own, dtype)
        return self._masks[window]

    def _by_prompt(self, by_row: Tensor) -> Tensor:
        """[rows, key heads, queries, x] to [slots, key heads, seats · queries, x]."""
        seated = by_row.index_select(0, self.sitters).unflatten(0, (self.used.slots, self.used.seats))
        return seated.transpose(1, 2).flatten(2, 3)

    def _by_row(self, by_prompt: Tensor) -> Tensor:
        seated = by_prompt.unflatten(2, (self.used.seats, -1)).transpose(1, 2)
        return seated.flatten(0, 1).index_select(0, self.seats)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prompts, own = self.cache.layer(layer.index, key)
        own[0][self.rows, :, self.written] = key
        own[1][self.rows, :, self.written] = value
        prompts = prompts[:, : self.used.slots, :, : self.used.prompt_length]
        own = own[:, : self.used.rows, :, : self.used.length]

        query = (query * layer.scaling).unflatten(1, (key.shape[1], -1))  # query heads beside their key head
        prompt_mask, own_mask = self._mask(layer.window, query.dtype)
        prompt_scores = layer.capped(self._by_row(self._by_prompt(query) @ prompts[0].mT)) + prompt_mask
        own_scores = layer.capped(query @ own[0].mT) + own_mask
        weights = torch.cat([prompt_scores, own_scores], -1).softmax(-1, dtype=torch.float32).to(value.dtype)
        on_prompt, on_own = weights.split([self.used.prompt_length, self.used.length], -1)
        return (self._by_row(self._by_prompt(on_prompt) @ prompts[1]) + on_own @ own[1]).flatten(1, 2)


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
