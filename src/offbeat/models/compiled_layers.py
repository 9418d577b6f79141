"""Runs each layer of a Llama-like decoder on a GPU as four products, with compiled functions between them.

The sampler and the learner share this, and each brings its own way to join linear layers into one product.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offbeat.kernels import compiled
from offbeat.models.architectures import feed_forwards, gated_mlp, rotates
from offbeat.models.attention import Layer, Plan
from offbeat.models.model import LanguageModel

Product = Callable[[Tensor], Tensor]


def side_by_side(parts: list[Any]) -> Product:
    """Stand in for a joined product, where adapters or quantisation keep its parts apart."""
    return parts[0] if len(parts) == 1 else lambda inputs: torch.cat([part(inputs) for part in parts], -1)


def _norm(module: Any) -> compiled.Norm:
    return module.weight, module.variance_epsilon


def _angles(position_embeddings: tuple[Tensor, Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
    if position_embeddings is None:
        return None, None
    cos, sin = (part.squeeze(0) for part in position_embeddings)
    first, second = sin.chunk(2, -1)
    return cos, torch.cat([-first, second], -1)


class _Carried(NamedTuple):
    """One layer hands this to the next, whose first norm then adds the update in the same kernel."""

    stream: Tensor
    update: Tensor
    angles: tuple[Tensor | None, Tensor | None]


class _CompiledLayer:
    def __init__(
        self, model: LanguageModel, name: str, settings: Layer, join: Callable[..., Product]
    ) -> None:
        self.module = module = model.module.get_submodule(name)
        self.settings, self.dtype, self.rotates = settings, model.dtype, rotates(module.self_attn)
        self.counts = [model.architecture.num_attention_heads, *[model.architecture.num_key_value_heads] * 2]
        self.scale = float(getattr(module, "residual_multiplier", 1))  # Granite's
        self.is_last = module is model.decoder.layers[-1]
        self.qkv = join(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        paths = feed_forwards(module)
        self.unfused = list(map(module.get_submodule, paths))  # experts keep their own code
        self.gate_up: Product | None = None
        if len(paths) == 1 and (form := gated_mlp(self.unfused[0])):
            self.gate_up = join(*(f"{name}.{paths[0]}.{part}" for part in form.gate_up))
            self.down = self.unfused[0].get_submodule(form.down)

    def __call__(
        self, states: Tensor | _Carried, *_: Any, position_embeddings: Any, plan: Plan, **__: Any
    ) -> Any:
        module, attention, norm = self.module, self.module.self_attn, _norm(self.module.input_layernorm)
        if isinstance(states, Tensor):
            stream, angles = states.squeeze(0), _angles(position_embeddings)
            normed = compiled.rms_norm(stream, norm, self.dtype)
        else:
            angles = states.angles
            stream, normed = compiled.add_rms_norm(states.stream, states.update, self.scale, norm)
        norms = [_norm(attention.q_norm), _norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        heads = compiled.split_heads(
            self.qkv(normed), *(angles if self.rotates else (None, None)), norms, self.counts
        )
        attended = plan.attend(self.settings, *heads)
        update = attention.o_proj(attended.flatten(1))
        stream, normed = compiled.add_rms_norm(
            stream, update, self.scale, _norm(module.post_attention_layernorm)
        )
        if self.gate_up:
            update = self.down(compiled.swiglu(self.gate_up(normed)))
        else:
            first, *others = (mlp(normed[None]).squeeze(0) for mlp in self.unfused)
            update = sum(others, first)
        if self.is_last:
            return stream.add(update, alpha=self.scale).unsqueeze(0)
        return _Carried(stream, update.to(self.dtype), angles)


def compile_layers(
    model: LanguageModel, layers: list[Layer], join: Callable[..., Product], undo: contextlib.ExitStack
) -> None:
    """Replace each layer's forward pass until `undo` closes. `join` takes the names of linear layers."""
    for settings in layers:
        layer = _CompiledLayer(model, f"{model.decoder_name}.layers.{settings.index}", settings, join)
        layer.module.forward = layer
        undo.callback(delattr, layer.module, "forward")
