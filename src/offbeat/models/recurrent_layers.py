"""Runs the recurrent layers of hybrid models under a plan, which says where each token's state comes from.

transformers has no hook for these layers as it has for attention, so each family's forward pass is restated here.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from offbeat.models.recurrence import DeltaInputs


class Recurrence(Protocol):
    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve [tokens, channels] causally with a [channels, width] weight."""

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """Apply the gated delta rule, and return [tokens, heads, value size]."""


@dataclass(frozen=True)
class HybridPlan:
    """This is the plan of a pass through a model that has both attention and recurrent layers."""

    attend: Callable[..., Tensor]
    recurrence: Recurrence


def _convolve(conv: Any, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
    outputs = recurrence.convolve(layer, inputs, conv.weight[:, 0])
    return outputs if conv.bias is None else outputs + conv.bias


def _short_convolution(module: Any, states: Tensor, recurrence: Recurrence) -> Tensor:
    """LFM2 gates its input before and after a convolution."""
    before, after, inputs = module.in_proj(states).chunk(3, -1)
    return module.out_proj(after * _convolve(module.conv, module.layer_idx, before * inputs, recurrence))


def _qwen3_5(module: Any, states: Tensor, recurrence: Recurrence) -> Tensor:
    projections = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
    return _gated_delta(module, recurrence, *(project(states) for project in projections))


def _qwen3_next(module: Any, states: Tensor, recurrence: Recurrence) -> Tensor:
    """Qwen3-Next has the same layer as Qwen3.5, with its projections interleaved by head."""
    mixed = module.in_proj_qkvz(states)[None], module.in_proj_ba(states)[None]
    *qkv, gate, rate, decay = (part[0].flatten(1) for part in module.fix_query_key_value_ordering(*mixed))
    return _gated_delta(module, recurrence, torch.cat(qkv, 1), gate, rate, decay)


def _gated_delta(
    module: Any, recurrence: Recurrence, qkv: Tensor, gate: Tensor, rate: Tensor, decay: Tensor
) -> Tensor:
    tokens, heads, layer = len(qkv), module.num_v_heads, module.layer_idx
    with torch.autocast(qkv.device.type, enabled=False):
        mixed = silu(_convolve(module.conv1d, layer, qkv, recurrence))
        both, value = mixed.split([2 * module.key_dim, module.value_dim], 1)
        both = both.view(tokens, 2, module.num_k_heads, -1)
        both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        if heads != module.num_k_heads:
            both = both.repeat_interleave(heads // module.num_k_heads, 2)
        query, key = both.unbind(1)
        inputs = DeltaInputs(
            query * module.head_k_dim**-0.5,
            key,
            value.view(tokens, heads, -1),
            decay=-module.A_log.float().exp() * softplus(decay.float() + module.dt_bias),
            rate=rate.float().sigmoid(),
        )
        output = recurrence.delta_rule(layer, inputs)
    return module.out_proj(module.norm(output, gate.reshape(output.shape)).flatten(1))


def _delta_numbers(architecture: Any) -> int:
    keys = architecture.linear_num_key_heads * architecture.linear_key_head_dim
    values = architecture.linear_num_value_heads * architecture.linear_value_head_dim
    stored_inputs = (architecture.linear_conv_kernel_dim - 1) * (2 * keys + values)
    return architecture.linear_key_head_dim * values + stored_inputs


@dataclass(frozen=True)
class Family:
    layer_type: str  # its name in the config's `layer_types`
    module: str  # how the name of its class ends
    forward: Callable[[Any, Tensor, Recurrence], Tensor]
    state_numbers: Callable[[Any], int]  # what one such layer keeps for one sequence


_QWEN3_5 = Family("linear_attention", "GatedDeltaNet", _qwen3_5, _delta_numbers)
_LFM2 = Family("conv", "ShortConv", _short_convolution, lambda one: (one.conv_L_cache - 1) * one.hidden_size)
FAMILIES = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_next": Family("linear_attention", "GatedDeltaNet", _qwen3_next, _delta_numbers),
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "lfm3": _LFM2,
}


def family_of(architecture: Any) -> Family | None:
    return FAMILIES.get(architecture.model_type)


def state_bytes(architecture: Any) -> int:
    """Bound what all the recurrent layers keep for one sequence. It is 0 for a model with attention alone."""
    if family := family_of(architecture):
        return 4 * family.state_numbers(architecture) * architecture.layer_types.count(family.layer_type)
    return 0


def follow_plans(model: Any, undo: contextlib.ExitStack) -> None:
    """Have a transformers model's recurrent layers take their states from each pass's plan until `undo` closes."""
    if family := family_of(model.config.get_text_config()):
        for module in model.modules():
            if type(module).__name__.endswith(family.module):
                undo.callback(setattr, module, "forward", module.forward)
                module.forward = functools.partial(_forward, family, module)


def _forward(family: Family, module: Any, hidden_states: Tensor, plan: HybridPlan, **_: Any) -> Tensor:
    return family.forward(module, hidden_states.squeeze(0), plan.recurrence).unsqueeze(0)
