"""These pure functions are all that lies between a layer's products on a GPU. torch.compile fuses each.

They compute in fp32. Their first arguments have a row for each token, and one compilation serves any number.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Norm = tuple[Tensor, float]  # an RMS norm's weight and epsilon

# Kernels are chosen by the start-up check's sizes and by no timing, so that a resumed run adds in the same order.
_OPTIONS = {"deterministic": True, "triton.autotune_pointwise": False, "compile_threads": 1}


@functools.cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    # Each model and dtype has its own variants: with and without gradients, and for a lone token.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(function, dynamic=False, options=_OPTIONS)  # type: ignore[arg-type]


def _by_token(count: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function whose first `count` arguments are None or have a row for each token."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            for rows in arguments[:count]:
                if rows is not None and len(rows) > 1:
                    torch._dynamo.mark_dynamic(rows, 0)
            return _compile(function)(*arguments)

        return call

    return decorate


def _normed(values: Tensor, norm: Norm) -> Tensor:
    weight, eps = norm
    return values * (values.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


@_by_token(1)
def rms_norm(stream: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    return _normed(stream, norm).to(dtype)


@_by_token(2)
def add_rms_norm(stream: Tensor, update: Tensor, scale: float, norm: Norm) -> tuple[Tensor, Tensor]:
    """Add an update to the residual stream, and give the sum and its norm."""
    stream = stream + scale * update.float()
    return stream, _normed(stream, norm).to(update.dtype)


@_by_token(3)
def split_heads(
    qkv: Tensor, cos: Tensor | None, sin: Tensor | None, norms: list[Norm], counts: list[int]
) -> list[Tensor]:
    """Cut a joined product into `counts` heads of queries, keys and values, and norm and rotate the first two.

    The first half of each row of `sin` must be negated.
    """
    *parts, value = qkv.unflatten(1, (sum(counts), -1)).split(counts, 1)
    for index, part in enumerate(parts):
        part = _normed(part.float(), norms[index]) if norms else part.float()
        if cos is not None and sin is not None:
            swapped = part.unflatten(2, (2, -1)).flip(2).flatten(2)  # unlike `cat`, this always fuses
            part = part * cos[:, None] + swapped * sin[:, None]
        parts[index] = part.to(qkv.dtype)
    # A sampler writes the values to its cache from where they lie. A copy has their gradient join the others'.
    return [*parts, value.clone(memory_format=torch.contiguous_format) if qkv.requires_grad else value]


@_by_token(1)
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return (torch.nn.functional.silu(gate.float()) * up).to(gate_up.dtype)


@_by_token(2)
def token_logprobs(logits: Tensor, ids: Tensor) -> Tensor:
    """Pick with a mask, since the gradient of `gather` would be a second tensor as wide as the logits."""
    chosen = torch.arange(logits.shape[1], device=logits.device) == ids[:, None]
    return logits.float().where(chosen, 0).sum(-1) - logits.float().logsumexp(-1)
