"""Prepares weights once for the CPU's matrix kernel, with any adapter merged in."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from offbeat import kernels
from offbeat.models import LanguageModel, precision
from offbeat.models.adapters import lora_update, merge_experts_once
from offbeat.models.hardware import has_onednn
from offbeat.models.quantisation import QuantisedLinear


def is_linear(module: Any) -> bool:
    return type(_base(module)) in (nn.Linear, QuantisedLinear)


def _base(module: Any) -> Any:
    return getattr(module, "base_layer", module)


def pack(model: LanguageModel, *names: str) -> Callable[[Tensor], Tensor]:
    """Join linear layers that read one input, such as q, k and v, into a single product."""
    dtype, layers = model.dtype, [model.module.get_submodule(name) for name in names]
    if any(isinstance(_base(layer), QuantisedLinear) for layer in layers):
        parts = [_unmerged(layer, dtype) for layer in layers]
        return parts[0] if len(parts) == 1 else lambda inputs: torch.cat([part(inputs) for part in parts], -1)
    weights = [
        precision.cast(
            one.weight + lora_update(one) if hasattr(one, "lora_A") else one.weight, f"{name}.weight", dtype
        )
        for name, one in zip(names, layers, strict=True)
    ]
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(dtype)
    return _product(weights, bias)


def _unmerged(layer: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Run a quantised layer beside its adapter. A merged copy would take the room that quantising saved."""
    base, bias = _base(layer), None if layer.bias is None else layer.bias.to(dtype)

    def frozen(inputs: Tensor) -> Tensor:
        matrix = base.matrix() if isinstance(base, QuantisedLinear) else base.weight
        return _product([matrix], bias, reused=False)(inputs)

    if base is layer:
        return frozen
    down, up = (_product([side["default"].weight.to(dtype)], None) for side in (layer.lora_A, layer.lora_B))
    return lambda inputs: frozen(inputs).add_(up(down(inputs)), alpha=layer.scaling["default"])


def _product(weights: list[Tensor], bias: Tensor | None, reused: bool = True) -> Callable[[Tensor], Tensor]:
    """Multiply by stacked weights. Our kernel reads them where they lie, and oneDNN takes a copy."""
    dtype, ops = weights[0].dtype, kernels.on(weights[0].device)
    if ops and torch.backends.cpu.get_cpu_capability() == "AVX2" and all(map(ops.fits_linear, weights)):
        return ops.linear_with(weights, bias)
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    if not has_onednn(dtype):
        return lambda inputs: nn.functional.linear(inputs.to(dtype), weight, bias)
    weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64) if reused else weight
    product = torch.ops.mkldnn._linear_pointwise.default

    def linear(inputs: Tensor) -> Tensor:
        if inputs.numel() != inputs.shape[-1]:
            return product(inputs.to(dtype), weight, bias, "none", [], "")
        # oneDNN sums a lone row in another order. Doubled, it gets the same bits as in any other batch.
        doubled = inputs.to(dtype).reshape(1, -1).repeat(2, 1)
        return product(doubled, weight, bias, "none", [], "")[0].view(*inputs.shape[:-1], -1)

    return linear


def pack_in_place(model: LanguageModel, undo: contextlib.ExitStack, only: str = "") -> None:
    """On a CPU, have linear layers whose names start with `only` run on packed copies until `undo` closes."""
    if model.device.type != "cpu":
        return
    merge_experts_once(model.module, undo)
    # A wrapper's tower never runs in this copy.
    used = {
        module for part in (model.decoder, model.module.get_output_embeddings()) for module in part.modules()
    }
    for name, module in ((name, one) for name, one in model.module.named_modules() if one in used):
        if is_linear(module) and name.startswith(only) and ".base_layer" not in name and ".lora_" not in name:
            module.forward = pack(model, name)
            undo.callback(delattr, module, "forward")
