"""Runs a step on the CPU kernels: all of each layer for the decoders that we know, and attention for any other."""

import numpy as np
import torch
from torch import Tensor

from offbeat.inference.kv_cache import KVCache
from offbeat.inference.packed import is_linear, pack
from offbeat.inference.scheduler import Step
from offbeat.kernels import layers, ops, paged_attention
from offbeat.models import LanguageModel
from offbeat.models.architectures import is_gated_mlp
from offbeat.models.attention import Layer


class KernelPlan:
    """Attends over the paged cache in place, under the model's own modules."""

    def __init__(self, cache: KVCache, step: Step) -> None:
        self.cache, self.attention = cache, ops.PagedAttention(step.positions, step.counts, step.tables)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out = query.new_empty(*query.shape[:2], value.shape[2])
        cache = tuple(map(ops.view, self.cache.layer(layer.index, key, value)))
        paged_attention.write(len(key), ops.array(key), ops.array(value), cache, self.attention.step)
        self.attention(layer.numbers, ops.array(query), cache, ops.view(out))
        return out


class _FusedLayer:
    def __init__(self, model: LanguageModel, name: str, settings: Layer) -> None:
        module = model.module.get_submodule(name)
        attention, self.index, self.settings = module.self_attn, settings.index, settings.numbers
        self.before_attention, self.before_mlp = map(
            _norm, (module.input_layernorm, module.post_attention_layernorm)
        )
        head_norms = [
            _norm(getattr(attention, norm)) for norm in ("q_norm", "k_norm") if hasattr(attention, norm)
        ]
        weights = np.array([weight for weight, _ in head_norms], np.float32).reshape(-1, attention.head_dim)
        self.head_norms = weights, head_norms[0][1] if head_norms else 0.0
        self.qkv = pack(model, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.output = pack(model, f"{name}.self_attn.o_proj")
        self.mlp = module.mlp  # such as experts, which keep their own code
        if is_gated_mlp(module.mlp) and is_linear(module.mlp.down_proj):
            self.mlp, self.down = None, pack(model, f"{name}.mlp.down_proj")
            self.gate_up = pack(model, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")


def _norm(module: torch.nn.Module) -> tuple[np.ndarray, float]:
    return ops.array(module.weight), module.variance_epsilon  # type: ignore[arg-type,return-value]


class FusedDecoder:
    """Takes four matrix products and five kernels for each layer of a Llama-like model."""

    def __init__(self, model: LanguageModel, settings: list[Layer]) -> None:
        self.model, self.base, prefix = model, model.module.base_model, model.module.base_model_prefix
        self.layers = [_FusedLayer(model, f"{prefix}.layers.{one.index}", one) for one in settings]
        self.norm, self.size = _norm(self.base.norm), self.base.layers[0].self_attn.head_dim
        self.heads = model.architecture.num_attention_heads
        self.mlp_width = model.architecture.intermediate_size
        self.no_keys = torch.empty(0, model.architecture.num_key_value_heads, self.size, dtype=model.dtype)

    def __call__(self, step: Step, cache: KVCache) -> Tensor:
        """Return the final state of every token."""
        tokens, dtype, view = len(step.ids), self.model.dtype, ops.view
        parts = (cache.layer(layer.index, self.no_keys, self.no_keys) for layer in self.layers)
        caches = [(view(keys), view(values)) for keys, values in parts]
        embedded = self.base.embed_tokens(torch.from_numpy(step.ids)).float()
        angles = self.base.rotary_emb(embedded, torch.from_numpy(step.positions)[None])
        angles, scratch = tuple(ops.array(part[0]) for part in angles), ops.scratch(2, self.size)
        attend = ops.PagedAttention(step.positions, step.counts, step.tables)
        # The layers share these buffers. Products take the tensors, and kernels the arrays that end in _.
        widths = embedded.shape[1], self.heads * self.size, self.heads * self.size, self.mlp_width
        normed, query, attended, gated = (torch.empty(tokens, width, dtype=dtype) for width in widths)
        stream_, normed_, gated_ = view(embedded), view(normed), view(gated)
        query_, attended_ = (view(part).reshape(tokens, -1, self.size) for part in (query, attended))
        update = torch.zeros_like(normed)
        for layer, cache_ in zip(self.layers, caches, strict=True):
            layers.add_rms_norm(tokens, stream_, view(update), *layer.before_attention, normed_)
            qkv_ = view(layer.qkv(normed)).reshape(tokens, -1, self.size)
            paged_attention.rotate_and_write(
                tokens, qkv_, layer.head_norms, angles, cache_, attend.step, scratch, query_
            )
            attend(layer.settings, query_, cache_, attended_)
            layers.add_rms_norm(tokens, stream_, view(layer.output(attended)), *layer.before_mlp, normed_)
            if layer.mlp is None:
                gate_up_ = view(layer.gate_up(normed))
                layers.swiglu(tokens, gate_up_, gate_up_, gated_)
                update = layer.down(gated)
            else:
                with self.model.autocast():
                    update = layer.mlp(normed[None])[0].to(dtype).contiguous()
        layers.add_rms_norm(tokens, stream_, view(update), *self.norm, normed_)
        return normed
