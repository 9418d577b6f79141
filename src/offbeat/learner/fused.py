"""Puts the CPU kernels under the learner's modules. They also keep less for the backward pass."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.kernels import ops
from offbeat.learner.linear import TunedLinear, linear_backward
from offbeat.learner.packed_attention import PackedPlan
from offbeat.learner.packing import PackedSequences
from offbeat.models import LanguageModel
from offbeat.models.architectures import GatedMlp, gated_mlp, is_llama_like, is_rms_norm, rotates
from offbeat.models.attention import Layer


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(inputs, weight)
        return ops.rms_norm(inputs, weight, eps, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        return *ops.rms_norm_backward(inputs, weight, ctx.eps, gradient), None, None


class _GatedDown(torch.autograd.Function):
    """Computes down(silu(gate) · up), and keeps two of its four wide tensors."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, down: TunedLinear) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(gate, up)
        return down(ops.swiglu(gate, up))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        for_product, for_weight = linear_backward(gradient, ops.swiglu(gate, up), ctx.weight)
        return *ops.swiglu_backward(gate, up, for_product), for_weight, None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.angles, ctx.dtype = (cos, sin), heads.dtype
        return ops.rotary(heads, cos, sin, 1.0, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        return ops.rotary(gradient, cos, sin, -1.0, ctx.dtype), None, None, None


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        packed: tuple,
        scaling: float,
    ) -> Tensor:
        output, lse = ops.attend_row(query, key, value, packed, scaling)
        if (
            sinks is not None
        ):  # a sink only enlarges the softmax's sum, so the backward kernel serves as it is
            output *= (lse - sinks[:, None]).sigmoid().T[: len(query), :, None]
            lse = lse.logaddexp(sinks.float()[:, None])
        ctx.packed, ctx.scaling = packed, scaling
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, sinks, output, lse = ctx.saved_tensors
        for_qkv = ops.attend_row_backward(tuple(qkv), ctx.packed, ctx.scaling, (output, gradient, lse))
        if sinks is None:
            return *for_qkv, None, None, None
        shares = (sinks - lse.T[: len(output)]).exp()
        return *for_qkv, -(shares * (output.float() * gradient).sum(-1)).sum(0), None, None


class TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(logits, ids, normalisers := ops.log_sum_exp(logits))
        return logits.gather(1, ids[:, None])[:, 0] - normalisers

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logits, ids, normalisers = ctx.saved_tensors
        return ops.logprob_backward(logits, ids, normalisers, gradient), None


class KernelPackedPlan:
    """Attends over packed sequences where they lie, with nothing gathered or padded."""

    def __init__(self, packed: PackedSequences, device: torch.device) -> None:
        ends, padding = np.zeros(len(packed.ids), np.int32), -len(packed.ids) % ops.LANES
        for path in packed.paths:
            ends[path.places] = np.maximum(ends[path.places], path.places[-1] + 1)
        last_ends = np.pad(ends, (0, padding)).reshape(-1, ops.LANES).max(1)
        self.arrays = np.pad(packed.positions.astype(np.int32), (0, padding)), ends, last_ends
        self.gathering = functools.cache(lambda: PackedPlan(packed, device))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scaling, window, cap = layer.numbers
        if cap:  # the kernel has no soft cap
            return self.gathering().attend(layer, query, key, value)
        return _PackedAttention.apply(query, key, value, layer.sinks, (*self.arrays, window), scaling)


def _norm(module: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    return _RmsNorm.apply(inputs, module.weight, module.variance_epsilon, dtype)


def _mlp(module: Any, form: GatedMlp, inputs: Tensor) -> Tensor:
    parts, down = [getattr(module, name)(inputs) for name in form.gate_up], getattr(module, form.down)
    return _GatedDown.apply(*(parts if len(parts) == 2 else parts[0].chunk(2, -1)), down.weight, down)


def _attention(module: Any, layer: Layer, hidden_states: Tensor, **given: Any) -> tuple[Tensor, None]:
    inputs, projections = hidden_states.squeeze(0), (module.q_proj, module.k_proj, module.v_proj)
    query, key, value = (project(inputs).view(len(inputs), -1, module.head_dim) for project in projections)
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    if rotates(module):
        cos, sin = (part[0] for part in given["position_embeddings"])
        query, key = (_Rotary.apply(part, cos, sin, value.dtype) for part in (query, key))
    return module.o_proj(given["plan"].attend(layer, query, key, value).flatten(1)).unsqueeze(0), None


def fuse_modules(model: LanguageModel, undo: contextlib.ExitStack) -> None:
    """Replace the forward pass of each module that we recognise, and leave every other alone."""
    known = is_llama_like(model.module)
    fused: dict[Any, Callable[..., Any]] = {}
    for name, module in model.module.named_modules():
        if is_rms_norm(module):
            # In a decoder that we know, only matrix products read these, so they can be rounded at once.
            dtype = model.dtype if known and "self_attn" not in name else torch.float32
            fused[module] = functools.partial(_norm, module, dtype)
        elif form := gated_mlp(module):
            down = getattr(module, form.down)
            if isinstance(down, TunedLinear) and down.bias is None:
                fused[module] = functools.partial(_mlp, module, form)
    for layer in model.attention_layers() if known else ():
        module = model.module.base_model.layers[layer.index].self_attn
        fused[module] = functools.partial(_attention, module, layer)
    for module, forward in fused.items():
        undo.callback(setattr, module, "forward", module.forward)
        module.forward = forward
