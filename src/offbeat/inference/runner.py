"""The model's two passes while sampling: read new prompts, and advance every completion by a token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from offbeat.inference.cache import Cache, DecodePlan, Extent, PrefillPlan
from offbeat.models import Policy
from offbeat.models.packing import pack, split

_PREFILL_TOKENS = 2048


class Runner:
    def __init__(self, policy: Policy, extent: Extent) -> None:
        self.policy = policy
        self.cache = Cache(extent)

    def prefill(self, prompts: Sequence[list[int]], slots: Sequence[int]) -> Tensor:
        """Cache each prompt in its slot, and return the state that predicts its first token."""
        states: dict[int, Tensor] = {}
        for indices in split(prompts, _PREFILL_TOKENS):
            row = pack([prompts[index] for index in indices])
            lengths = [len(path.places) for path in row.paths]
            places = np.concatenate([path.places for path in row.paths])
            filing = places, np.repeat([slots[index] for index in indices], lengths), row.positions[places]
            plan = PrefillPlan(
                self.policy.plan(row),
                self.cache,
                *(torch.from_numpy(a).to(self.policy.device) for a in filing),
            )
            last = np.array([path.places[-1] for path in row.paths])
            states.update(zip(indices, self.policy.hidden_at(row, last, plan), strict=True))
        return torch.stack([states[index] for index in range(len(prompts))])

    def decode(self, table: np.ndarray) -> Tensor:
        """`table` is [5, rows]: each row's new token, tokens cached, prompt length, slot and seat in it."""
        used = extent_of(table)
        return self.forward(used, *self.to_device(table, used))

    def to_device(self, table: np.ndarray, used: Extent) -> tuple[Tensor, Tensor]:
        """Rows beyond the table's, and empty seats, compute something harmless that nobody reads."""
        seats = table[3] * used.seats + table[4]
        rows = np.zeros((4, used.rows), dtype=np.int64)
        rows[:, : len(seats)] = [*table[:3], seats]
        sitters = np.zeros(used.slots * used.seats, dtype=np.int64)
        sitters[seats] = np.arange(len(seats))
        return torch.from_numpy(rows).to(self.policy.device), torch.from_numpy(sitters).to(self.policy.device)

    def forward(self, used: Extent, rows: Tensor, sitters: Tensor) -> Tensor:
        tokens, written, prompt_lengths, _ = rows
        return self.policy.hidden(
            tokens, prompt_lengths + written, DecodePlan(self.cache, used, rows[1:], sitters)
        )


def extent_of(table: np.ndarray) -> Extent:
    _, written, prompt_length, slot, seat = table.max(axis=1).tolist()
    return Extent(slot + 1, prompt_length, seat + 1, table.shape[1], written + 1)
