"""Runs a step on the CPU kernels: all of each layer for the decoders that we know, and attention for any other."""

import functools

import numpy as np
import torch
from torch import Tensor

from offbeat.inference.kv_cache import KVCache
from offbeat.inference.packed import is_linear, pack
from offbeat.inference.scheduler import Step
from offbeat.inference.states import SlotRecurrence, StateCache
from offbeat.kernels import layers, ops, paged_attention
from offbeat.models import LanguageModel
from offbeat.models.architectures import feed_forwards, gated_mlp, rotates
from offbeat.models.attention import Layer
from offbeat.models.recurrence import DeltaInputs


def _settings(layer: Layer) -> tuple:
    return *layer.numbers, np.zeros(0, np.float32) if layer.sinks is None else ops.array(layer.sinks.float())


class KernelPlan:
    """Attends over the paged cache in place, under the model's own modules."""

    def __init__(self, cache: KVCache, step: Step) -> None:
        self.cache, self.step = cache, ops.paged_step(step.positions, step.counts, step.tables)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        tokens, heads, size = key.shape
        out = query.new_empty(tokens, query.shape[1], value.shape[2])
        cache = tuple(map(ops.view, self.cache.layer(layer.index, key, value)))
        work = ops.paged_scratch(self.step, query.shape[1] // heads, size, value.shape[2])
        paged_attention.write(tokens * heads, ops.array(key), ops.array(value), cache, self.step)
        paged_attention.attend(
            tokens * heads, ops.array(query), cache, self.step, _settings(layer), work, ops.view(out)
        )
        return out


class KernelRecurrence(SlotRecurrence):
    """Advances the delta rule's matrices where they lie, since a copy of them costs more than the rule."""

    def __init__(self, cache: StateCache, slots: Tensor, counts: np.ndarray) -> None:
        super().__init__(cache, slots, counts)
        self.counts = counts

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        return ops.advance_states(inputs, self.slots.numpy(), self.counts, self.matrices(layer, inputs))


class _FusedLayer:
    def __init__(self, model: LanguageModel, name: str, settings: Layer) -> None:
        module = model.module.get_submodule(name)
        attention, self.index, self.settings = module.self_attn, settings.index, _settings(settings)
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
        self.rotates, self.inner_width = rotates(attention), 0
        paths = [f"{name}.{part}" for part in feed_forwards(module)]
        self.unfused = list(map(model.module.get_submodule, paths))  # experts keep their own code
        form = gated_mlp(self.unfused[0]) if len(paths) == 1 else None
        if form and is_linear(down := self.unfused[0].get_submodule(form.down)):
            self.unfused, self.inner_width = [], down.in_features
            self.gate_up = pack(model, *(f"{paths[0]}.{part}" for part in form.gate_up))
            self.down = pack(model, f"{paths[0]}.{form.down}")


def _norm(module: torch.nn.Module) -> tuple[np.ndarray, float]:
    return ops.array(module.weight), module.variance_epsilon  # type: ignore[arg-type,return-value]


class FusedDecoder:
    """Takes four matrix products and four kernels for each layer of a Llama-like model."""

    def __init__(self, model: LanguageModel, settings: list[Layer]) -> None:
        self.model, self.base, prefix = model, model.module.base_model, model.module.base_model_prefix
        self.layers = [_FusedLayer(model, f"{prefix}.layers.{one.index}", one) for one in settings]
        self.norm, self.size = _norm(self.base.norm), self.base.layers[0].self_attn.head_dim
        self.heads, self.key_heads = (
            model.architecture.num_attention_heads,
            model.architecture.num_key_value_heads,
        )
        self.widths = (
            model.architecture.hidden_size,
            self.heads * self.size,
            max(layer.inner_width for layer in self.layers),
        )
        # Granite scales its embeddings, and whatever a layer adds to the residual stream.
        self.embedding_scale = getattr(self.base, "embedding_multiplier", 1)
        self.residual_scale = float(getattr(self.base.layers[0], "residual_multiplier", 1))
        self._caches: list[tuple[np.ndarray, ...]] = []

    def _arrays_of(self, cache: KVCache) -> list[tuple[np.ndarray, ...]]:
        if not self._caches or len(self._caches[0][0]) != cache.size:
            shape = torch.empty(0, self.key_heads, self.size, dtype=self.model.dtype)
            self._caches = [tuple(map(ops.view, cache.layer(one.index, shape, shape))) for one in self.layers]
        return self._caches

    def _angles(self, embedded: Tensor, positions: np.ndarray) -> dict[bool, tuple[np.ndarray, ...]]:
        """Give the cosines and sines for the layers that rotate, and those of no turn for any that do not."""
        angles: dict[bool, tuple[np.ndarray, ...]] = {}
        if any(layer.rotates for layer in self.layers):
            rotary = self.base.rotary_emb(embedded, torch.from_numpy(positions)[None])
            angles[True] = tuple(ops.array(part[0]) for part in rotary)
        if not all(layer.rotates for layer in self.layers):
            angles[False] = tuple(np.full((len(positions), self.size), one, np.float32) for one in (1, 0))
        return angles

    def __call__(self, step: Step, cache: KVCache) -> Tensor:
        """Return the final state of every token."""
        tokens, dtype, view = len(step.ids), self.model.dtype, ops.view
        embedded = self.base.embed_tokens(torch.from_numpy(step.ids)).float() * self.embedding_scale
        angles, scale = self._angles(embedded, step.positions), self.residual_scale
        paged = ops.paged_step(step.positions, step.counts, step.tables)
        work = ops.paged_scratch(paged, self.heads // self.key_heads, self.size, self.size)
        # Where one token reads what another writes, all must write before any attends.
        phases = [(True, True)] if step.only_decodes else [(True, False), (False, True)]
        # The layers share these buffers. Products take the tensors, and kernels the arrays that end in _.
        normed, attended, gated = (torch.empty(tokens, width, dtype=dtype) for width in self.widths)
        stream_, normed_, gated_ = view(embedded), view(normed), view(gated)
        attended_, update = view(attended).reshape(tokens, -1, self.size), torch.zeros_like(normed)
        for layer, cache_ in zip(self.layers, self._arrays_of(cache), strict=True):
            layers.add_rms_norm(tokens, stream_, view(update), scale, *layer.before_attention, normed_)
            qkv_ = view(layer.qkv(normed)).reshape(tokens, -1, self.size)
            inputs = qkv_, layer.head_norms, angles[layer.rotates]
            for phase in phases:
                paged_attention.from_projection(
                    tokens * self.key_heads, inputs, cache_, paged, layer.settings, work, attended_, phase
                )
            update = layer.output(attended)
            layers.add_rms_norm(tokens, stream_, view(update), scale, *layer.before_mlp, normed_)
            if not layer.unfused:
                gate_up_ = view(layer.gate_up(normed))
                layers.swiglu(tokens, gate_up_, gate_up_, gated_)
                update = layer.down(gated)
            else:
                with self.model.autocast():
                    parts = (mlp(normed[None])[0] for mlp in layer.unfused)
                    update = functools.reduce(torch.add, parts).to(dtype).contiguous()
        layers.add_rms_norm(tokens, stream_, view(update), scale, *self.norm, normed_)
        return normed
