"""Prepares weights once for the device's matrix products, with any adapter merged in."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from offbeat import kernels
from offbeat.models import LanguageModel, precision
from offbeat.models.adapters import adapted_weights, lora_update, merge_experts_once, plain_name
from offbeat.models.architectures import is_llama_like
from offbeat.models.attention import Layer
from offbeat.models.compiled_layers import Product, compile_layers, side_by_side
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
        return side_by_side([_unmerged(layer, dtype) for layer in layers])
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
    if not (weight.is_cpu and has_onednn(dtype)):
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


def copied_bytes(model: LanguageModel) -> int:
    """Count the bytes of the merged and the joined weights that `pack_for_gpu` makes."""
    adapted, joins = adapted_weights(model.module), is_llama_like(model.module)
    return model.dtype.itemsize * sum(
        weight.numel()
        for name, weight in model.module.named_parameters()
        if plain_name(name) in adapted
        or (joins and re.search(r"\.(q|k|v|gate|up)_proj\.weight$", plain_name(name)))
    )


def pack_for_gpu(model: LanguageModel, layers: list[Layer], copies: bool, undo: contextlib.ExitStack) -> None:
    """Compile these layers until `undo` closes. With room for `copies`, also join products and merge adapters."""
    packed: set[str] = set()

    def may_copy(*names: str) -> bool:
        return copies and all(type(_base(model.module.get_submodule(name))) is nn.Linear for name in names)

    def join(*names: str) -> Product:
        packed.update(names)
        return (
            pack(model, *names)
            if may_copy(*names)
            else side_by_side(list(map(model.module.get_submodule, names)))
        )

    compile_layers(model, layers, join, undo)
    if copies:
        merge_experts_once(model.module, undo)
    for name, module in model.module.named_modules():
        if hasattr(module, "lora_A") and name not in packed and may_copy(name):
            module.forward = pack(model, name)
            undo.callback(delattr, module, "forward")
