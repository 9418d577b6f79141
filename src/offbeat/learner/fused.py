"""RMS norms and gated MLPs that keep less for the backward pass, and recompute the cheap rest.

A module is recognised by what it computes on a few random inputs, not by its name, and is left alone otherwise.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from offbeat.learner.linear import TunedLinear, linear_backward


def _inverse_rms(inputs: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    return length.square_().div_(inputs.shape[-1]).add_(eps).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _inverse_rms(inputs, eps)
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, scale = ctx.saved_tensors
        normed = inputs * scale
        product = gradient * normed
        for_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (product @ weight)[..., None] / len(weight)
        return (gradient * weight).addcmul_(normed, along, value=-1).mul_(scale), for_weight, None


class _GatedDown(torch.autograd.Function):
    """down(silu(gate) · up), keeping two of its four wide tensors."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, down: TunedLinear) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(gate, up)
        return down(silu(gate).mul_(up))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        gate, up = ctx.saved_tensors
        opened = silu(gate)
        for_product, for_weight = linear_backward(gradient, opened * up, ctx.weight)
        for_up = opened.mul_(for_product)
        return torch.ops.aten.silu_backward(for_product.mul_(up), gate), for_up, for_weight, None


def _norm(module: Any, inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _inverse_rms(inputs, module.variance_epsilon).mul(inputs).mul_(module.weight)
    return _RmsNorm.apply(inputs, module.weight, module.variance_epsilon)


def _mlp(module: Any, inputs: Tensor) -> Tensor:
    gate, up, down = module.gate_proj(inputs), module.up_proj(inputs), module.down_proj
    if not torch.is_grad_enabled():
        return down(silu(gate).mul_(up))
    return _GatedDown.apply(gate, up, down.weight, down)


def _candidate(module: Any) -> tuple[Callable[[Any, Tensor], Tensor], int] | None:
    """The fused form that the module looks like, and its input's width."""
    if hasattr(module, "variance_epsilon") and [p.ndim for p in module.parameters()] == [1]:
        return _norm, len(module.weight)
    down = getattr(module, "down_proj", None)
    gated = {name for name, _ in module.named_children()} == {"gate_proj", "up_proj", "down_proj", "act_fn"}
    return (
        (_mlp, down.out_features) if gated and isinstance(down, TunedLinear) and down.bias is None else None
    )


@torch.no_grad()
def fuse_modules(model: nn.Module, undo: contextlib.ExitStack) -> None:
    """For fp32 arithmetic."""
    draws = torch.Generator().manual_seed(0)
    for module in model.modules():
        if candidate := _candidate(module):
            fused, width = candidate
            # Rows small and large, so that an epsilon, a mean or a clamp of the module's own would show.
            probe = (torch.randn(1, 3, width, generator=draws) + 1) * torch.tensor([[1e-3], [1.0], [100.0]])
            probe = probe.to(next(module.parameters()))
            try:
                expected = module(probe)
                same = ((fused(module, probe) - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all()
            except TypeError:  # it takes more than one input
                continue
            if same and module.forward.__code__.co_argcount == 2:
                module.forward = functools.partial(fused, module)
                undo.callback(delattr, module, "forward")
