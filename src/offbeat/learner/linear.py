"""Linear layers on the kernels that suit the hardware. The weights and their names stay as they were."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from offbeat.models.hardware import has_avx512, has_onednn

_SMALL = 2**16  # below this many weights, the call costs more than the product


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def linear_backward(gradient: Tensor, inputs: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Gradients for the inputs and the weight. The second is added in place where it can be, and is then None."""
    for_weight = None
    if inputs is not None and weight.requires_grad:
        rows, inputs = gradient.flatten(0, -2), inputs.flatten(0, -2)
        if weight.grad is None:
            for_weight = rows.T @ inputs
        else:
            weight.grad.addmm_(rows.T, inputs)
    return gradient @ weight, for_weight


class _CpuLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        # On AVX2, torch's own kernel is the faster one once there are enough rows to pay for its packing.
        few_rows = inputs.numel() < 256 * inputs.shape[-1]
        use_onednn = has_onednn(inputs.dtype) and (few_rows or has_avx512())
        return (_onednn if use_onednn else nn.functional.linear)(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        for_bias = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return *linear_backward(gradient, ctx.saved_tensors[0], ctx.weight), for_bias


class TunedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and not torch.is_autocast_enabled("cpu"):
            return _CpuLinear.apply(input, self.weight, self.bias)
        return super().forward(input)


def tune_linears(model: nn.Module, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALL:
            module.__class__ = TunedLinear
            undo.callback(setattr, module, "__class__", nn.Linear)


def make_embeddings_sparse(model: nn.Module, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.is_cpu:
            module.sparse = True  # a pass then adds only its own rows to the dense gradient
            undo.callback(setattr, module, "sparse", False)
