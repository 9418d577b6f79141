"""Runs the learner's linear layers on the kernels that suit the device. Weights and their names stay as they were."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from offbeat import kernels
from offbeat.models.compiled_layers import Product, side_by_side
from offbeat.models.hardware import has_avx512, has_onednn

_SMALL = 2**16  # below this many weights, the call costs more than the product


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute inputs @ weight.T + bias."""
    # On AVX2, torch's own kernel is the faster one once there are enough rows to pay for its packing.
    if has_onednn(inputs.dtype) and (has_avx512() or inputs.numel() < 256 * inputs.shape[-1]):
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return nn.functional.linear(inputs, weight, bias)


def linear_backward(gradient: Tensor, inputs: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of the inputs and the weight. The second is None if it could be added in place."""
    for_weight = None
    if inputs is not None and weight.requires_grad:
        rows, inputs = gradient.flatten(0, -2), inputs.flatten(0, -2)
        if weight.grad is not None and weight.grad.dtype == rows.dtype:
            weight.grad.addmm_(rows.T, inputs)
        elif weight.grad is not None and (ops := kernels.on(weight.device)):
            ops.add_into(weight.grad, rows.T @ inputs)
        else:
            for_weight = rows.T @ inputs
    wide = gradient.dtype == torch.float32 and has_avx512()
    return _product(gradient, weight.T) if wide else gradient @ weight, for_weight


class _CpuLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        return _product(inputs, weight, None if bias is None else bias.to(weight.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        for_bias = gradient.flatten(0, -2).sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return *linear_backward(gradient, ctx.saved_tensors[0], ctx.weight), for_bias


class TunedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # FSDP gathers the output layer in fp32 even where the model computes in bf16.
        if input.is_cpu and (self.weight.dtype == torch.bfloat16 or not torch.is_autocast_enabled("cpu")):
            return _CpuLinear.apply(input.to(self.weight.dtype), self.weight, self.bias)
        return super().forward(input)


def tune_linears(model: nn.Module, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALL:
            module.__class__ = TunedLinear
            undo.callback(setattr, module, "__class__", nn.Linear)


class _JoinedLinear(torch.autograd.Function):
    """Multiplies by several weights at once on a GPU, and has each product add to its weight's fp32 gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        ctx.save_for_backward(inputs if any(weight.requires_grad for weight in weights) else None)
        return nn.functional.linear(
            inputs, _stacked(weights), None if bias is None else bias.to(inputs.dtype)
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), weights, rows = ctx.saved_tensors, ctx.weights, gradient.flatten(0, -2)
        for weight, own in zip(weights, rows.split(list(map(len, weights)), 1), strict=True):
            if weight.requires_grad:
                widening = {} if rows.dtype == torch.float32 else {"out_dtype": torch.float32}
                torch.addmm(weight.grad, own.T, inputs.flatten(0, -2), **widening, out=weight.grad)  # type: ignore[call-overload]
        for_bias = rows.sum(0, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        return gradient @ _stacked(weights), for_bias, *[None] * len(weights)


def _stacked(parts: Any) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def joined(layers: list[Any]) -> Product:
    """Join linear layers that read one input. The gradients of their weights must have been set to zeros."""
    if any(type(layer) not in (nn.Linear, TunedLinear) for layer in layers):
        return side_by_side(layers)

    def product(inputs: Tensor) -> Tensor:
        bias = None if layers[0].bias is None else _stacked([layer.bias for layer in layers])
        return _JoinedLinear.apply(
            inputs.to(layers[0].weight.dtype), bias, *(layer.weight for layer in layers)
        )

    return product


class _Embedding(torch.autograd.Function):
    """Adds to the gradient's own rows. torch would build a whole second table for every pass."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, padding: int | None, ids: Tensor) -> Tensor:
        ctx.weight, ctx.padding, ctx.ids = weight, padding, ids.flatten()
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        rows = gradient.flatten(0, -2).float()
        rows = rows if ctx.padding is None else rows * (ctx.ids != ctx.padding)[:, None]  # which never learns
        ctx.weight.grad.index_add_(0, ctx.ids, rows)
        return None, None, None


def add_gradients_in_place(model: Any, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        kind = type(module)
        if kind not in (nn.Linear, TunedLinear, nn.Embedding) or not module.weight.requires_grad:
            continue
        if kind is nn.Embedding:
            module.forward = functools.partial(_Embedding.apply, module.weight, module.padding_idx)
        else:
            module.forward = joined([module])
        undo.callback(delattr, module, "forward")


def make_embeddings_sparse(model: nn.Module, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.is_cpu:
            module.sparse = True  # a pass then adds only its own rows to the dense gradient
            undo.callback(setattr, module, "sparse", False)
