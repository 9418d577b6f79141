"""Lays weights out once for the CPU's matrix kernel, with any adapter merged in."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from offbeat.models import LanguageModel, precision
from offbeat.models.hardware import has_onednn
from offbeat.models.loading import lora_update


def is_linear(module: Any) -> bool:
    return type(getattr(module, "base_layer", module)) is nn.Linear


def pack(model: LanguageModel, *names: str) -> Callable[[Tensor], Tensor]:
    """Copy linear layers that read one input, such as q, k and v, into a single product."""
    dtype, layers = model.dtype, [model.module.get_submodule(name) for name in names]
    weights = [
        precision.cast(
            one.weight + lora_update(one) if hasattr(one, "lora_A") else one.weight, f"{name}.weight", dtype
        )
        for name, one in zip(names, layers, strict=True)
    ]
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(dtype)
    if not has_onednn(dtype):
        return lambda inputs: nn.functional.linear(inputs.to(dtype), weight, bias)
    weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    product = torch.ops.mkldnn._linear_pointwise.default

    def linear(inputs: Tensor) -> Tensor:
        if inputs.numel() != inputs.shape[-1]:
            return product(inputs.to(dtype), weight, bias, "none", [], "")
        # oneDNN sums a lone row in another order. Doubled, it gets the same bits as in any other batch.
        return linear(inputs.reshape(1, -1).repeat(2, 1))[0].view(*inputs.shape[:-1], -1)

    return linear


def pack_in_place(model: LanguageModel, undo: contextlib.ExitStack, only: str = "") -> None:
    """On a CPU, have linear layers whose names start with `only` run on packed copies until `undo` closes."""
    for name, module in model.module.named_modules() if model.device.type == "cpu" else ():
        if is_linear(module) and name.startswith(only) and ".base_layer" not in name and ".lora_" not in name:
            module.forward = pack(model, name)
            undo.callback(delattr, module, "forward")
