"""Hooks into transformers' attention, so that each pass can bring a plan of which tokens see which."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from offbeat.models.architectures import key_layer

NAME = "offbeat"


class UnsupportedError(Exception):
    """The tuned path cannot serve this model."""


@dataclass(frozen=True)
class Layer:
    """These are the settings with which one layer attends."""

    index: int  # of the layer whose keys and values it reads, which is nearly always itself
    scaling: float
    window: int | None  # a token sees this many positions, its own included
    softcap: float | None
    sinks: Tensor | None = None  # [heads]: a score that joins each softmax, and has no value

    @property
    def numbers(self) -> tuple[float, int, float]:
        """These are the scaling, window and cap as kernels take them, with no None."""
        return float(self.scaling), self.window or 2**30, float(self.softcap or 0)

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


def additive_mask(behind: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Turn how far each key lies behind its query into 0 or −∞: with a window of 2, 0 and 1 give 0."""
    hidden = (behind < 0) if window is None else (behind < 0) | (behind >= window)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attend over [sequences, heads, length, size] with scores in fp32. Without a mask it is causal.

    The heads that share a key head may come folded into the length.
    """
    if layer.sinks is not None:
        return _attend_with_sinks(layer, layer.sinks, query, key, value, mask)
    if layer.softcap is not None or query.is_cuda:  # CUDA's masked kernel cannot share key heads
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    if layer.softcap is None:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=layer.scaling, enable_gqa=not query.is_cuda
        )
    assert mask is not None
    with torch.autocast(query.device.type, enabled=False):
        scores = layer.capped(query.float() @ key.float().mT * layer.scaling) + mask
    return scores.softmax(-1).to(value.dtype) @ value


def _attend_with_sinks(
    layer: Layer, sinks: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Add one key that all queries see, and that only their added columns meet, so that fused kernels still serve."""
    (*shape, size), width = query.shape, value.shape[3]
    scores = sinks.float().view(shape[1], -1, 1) / layer.scaling
    rounded = scores.to(query.dtype)  # with what it leaves over, this is nearly exact in bf16 too
    columns = pad(torch.cat([rounded, (scores - rounded).to(query.dtype)], -1), (0, 6))
    query = torch.cat([query, columns.expand(*shape, -1)], -1)
    key, value = (pad(part, (0, 8, 1, 0)) for part in (key, value))
    key[:, :, 0, size:] = 1
    bare = replace(layer, sinks=None)
    if mask is None:
        return attend(bare, pad(query, (0, 0, 1, 0)), key, value, None)[:, :, 1:, :width]
    return attend(bare, query, key, value, pad(mask, (1, 0)))[..., :width]


class Plan(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend over one pass. Each argument, and the result, is [tokens, heads, head size]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    plan: Plan | None = options.get("plan")
    if plan is None or attention_mask is not None:
        raise UnsupportedError("its attention takes no plan")
    layer = Layer(
        key_layer(module),
        options.get("scaling") or query.shape[-1] ** -0.5,
        options.get("sliding_window") or _window_in_mask(module),
        options.get("softcap"),
        options.get("s_aux"),
    )
    if query.dtype != value.dtype:  # under autocast, rotary embeddings turn queries and keys back into fp32
        query, key = query.to(value.dtype), key.to(value.dtype)
    # Unlike [0], squeeze needs no copy on the way back.
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return plan.attend(layer, query, key, value).unsqueeze(0), None


def _window_in_mask(module: Any) -> int | None:
    """Find the window of a model that tells it only to its mask, which is never built for our attention."""
    if "_offbeat_window" not in vars(module):  # reading a transformers config is slow
        config = getattr(module, "config", None)
        window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
        if window and not kinds:
            raise UnsupportedError("it does not say which layers use its sliding window")
        module._offbeat_window = window if kinds and kinds[module.layer_idx] == "sliding_attention" else None
    return module._offbeat_window


transformers.AttentionInterface.register(NAME, _attention)
