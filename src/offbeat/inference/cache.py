"""The key-value cache, and attention over it. A prompt is stored once, however many completions follow it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from offbeat.models.attention import Layer, Plan, additive_mask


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

    def __init__(self, cache: Cache, used: Extent, rows: Tensor, sitters: Tensor) -> None:
        """`rows` is [3, rows]: tokens cached, prompt length and seat. `sitters` gives each seat's row."""
        self.cache, self.used, self.rows, self.sitters = cache, used, rows, sitters
        self._indices: dict[tuple[int, int | None], _Indices] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        used, (rows, heads, size) = self.used, key.shape
        if (heads, layer.window) not in self._indices:
            self._indices[heads, layer.window] = _Indices(self, heads, layer.window, key.dtype)
        at = self._indices[heads, layer.window]
        prompts, own = self.cache.layer(layer.index, key)
        own.view(2, -1, size).index_copy_(1, at.new, torch.stack([key, value]).view(2, -1, size))
        prompt_keys, prompt_values = prompts.flatten(1, 2)[:, : used.slots * heads, : used.prompt_length]
        own_keys, own_values = own.flatten(1, 2)[:, : rows * heads, : used.length]

        # The query heads that share a key head go side by side. In bf16, scores would round by whole units.
        query, prompt_keys, own_keys = (
            query.reshape(rows * heads, -1, size).float(),
            prompt_keys.float(),
            own_keys.float(),
        )
        with torch.autocast(query.device.type, enabled=False):
            scores = torch.cat(
                [at.by_row(at.by_prompt(query).bmm(prompt_keys.mT)), query.bmm(own_keys.mT)], -1
            )
        scores = layer.capped(scores.mul_(layer.scaling)).add_(at.mask)
        weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
        on_prompt, on_own = weights.split_with_sizes([used.prompt_length, used.length], -1)
        from_prompt = at.by_row(at.by_prompt(on_prompt).bmm(prompt_values))
        return from_prompt.add_(on_own.bmm(own_values)).view(rows, -1, size)


class _Indices:
    """What all the layers of a step share. Each (row, key head) pair is one entry of a batched product."""

    def __init__(self, plan: DecodePlan, heads: int, window: int | None, dtype: torch.dtype) -> None:
        used, device = plan.used, plan.rows.device
        written, prompt_length, seat = plan.rows.repeat_interleave(heads, 1)
        entry = torch.arange(used.rows * heads, device=device)
        self.new = entry * plan.cache.extent.length + written
        self._slots, self._seats = used.slots * heads, used.seats
        self._to_rows = (seat // used.seats * heads + entry % heads) * used.seats + seat % used.seats
        self._to_seats = (plan.sitters.view(used.slots, 1, -1) * heads + entry[:heads, None]).flatten()

        in_prompt, in_own = (torch.arange(size, device=device) for size in (used.prompt_length, used.length))
        past_the_prompt = in_prompt >= prompt_length[:, None]
        behind_prompt = ((prompt_length + written)[:, None] - in_prompt).masked_fill(past_the_prompt, -1)
        behind = torch.cat([behind_prompt, written[:, None] - in_own], -1)
        self.mask = additive_mask(behind[:, None], window, dtype)

    def by_prompt(self, by_row: Tensor) -> Tensor:
        """[rows · heads, queries, x] to [slots · heads, seats · queries, x]."""
        return by_row.index_select(0, self._to_seats).view(self._slots, -1, by_row.shape[-1])

    def by_row(self, by_prompt: Tensor) -> Tensor:
        seated = by_prompt.view(self._slots * self._seats, -1, by_prompt.shape[-1])
        return seated.index_select(0, self._to_rows)
