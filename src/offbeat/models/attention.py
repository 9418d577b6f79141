"""Our hook into transformers' attention. The model stays its own; each pass brings a plan for who sees whom."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

NAME = "offbeat"


class UnsupportedError(Exception):
    """The tuned path cannot serve this model."""


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    index: int
    scaling: float
    window: int | None  # a token sees this many positions, its own included
    softcap: float | None

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


def additive_mask(behind: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """0 or −∞, from how many positions each key lies behind its query."""
    hidden = (behind < 0) if window is None else (behind < 0) | (behind >= window)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


class Plan(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each of them, and the result, is [tokens, heads, head size]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    plan: Plan | None = options.get("plan")
    if plan is None or attention_mask is not None:
        raise UnsupportedError("its attention takes no plan")
    layer = Layer(
        module.layer_idx,
        options.get("scaling") or query.shape[-1] ** -0.5,
        options.get("sliding_window") or _window_in_mask(module),
        options.get("softcap"),
    )
    if query.dtype != value.dtype:  # under autocast, rotary embeddings turn queries and keys back into fp32
        query, key = query.to(value.dtype), key.to(value.dtype)
    # Unlike [0], squeeze needs no copy on the way back.
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return plan.attend(layer, query, key, value).unsqueeze(0), None


def _window_in_mask(module: Any) -> int | None:
    """Some models tell only their mask about the window, and no mask is built for our attention."""
    if "_offbeat_window" not in vars(module):  # reading a transformers config is slow
        config = getattr(module, "config", None)
        window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
        if window and not kinds:
            raise UnsupportedError("it does not say which layers use its sliding window")
        module._offbeat_window = window if kinds and kinds[module.layer_idx] == "sliding_attention" else None
    return module._offbeat_window


transformers.AttentionInterface.register(NAME, _attention)
