"""Linear layers on the kernels that suit the hardware. The weights and their names stay as they were."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from offbeat.models.hardware import has_onednn

_SMALL = 2**16  # below this many weights, the call costs more than the product


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    """Also adds each weight gradient in place, where autograd would allocate it first and then add it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        (inputs,), weight = ctx.saved_tensors, ctx.weight
        rows = gradient.flatten(0, -2)
        for_weight = None
        if inputs is not None and weight.grad is not None:
            weight.grad.addmm_(rows.T, inputs.flatten(0, -2))
        elif inputs is not None:
            for_weight = rows.T @ inputs.flatten(0, -2)
        for_inputs = gradient @ weight if ctx.needs_input_grad[0] else None
        return for_inputs, for_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


class TunedLinear(nn.Linear):
    packed: tuple[Tensor, Tensor | None] | None = None  # weight and bias, while the weights are frozen

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is not None:
            weight, bias = self.packed
            kernel = _onednn if weight.is_mkldnn else nn.functional.linear
            return kernel(input.to(weight.dtype), weight, bias)
        if input.is_cpu and not torch.is_autocast_enabled("cpu") and has_onednn(input.dtype):
            return _OneDnnLinear.apply(input, self.weight, self.bias)
        return super().forward(input)

    def pack(self, dtype: torch.dtype) -> None:
        weight = self.weight.detach().to(dtype)
        if weight.is_cpu and has_onednn(dtype):
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
        self.packed = weight, None if self.bias is None else self.bias.detach().to(dtype)


def tune_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALL:
            module.__class__ = TunedLinear


@contextlib.contextmanager
def packed_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Run on copies of the weights, cast and laid out for the kernel once. No copy outlives the block."""
    layers = [module for module in model.modules() if isinstance(module, TunedLinear) and not module.packed]
    try:
        for layer in layers:
            layer.pack(dtype)
        yield
    finally:
        for layer in layers:
            layer.packed = None
