"""Reads what differs between architectures from a model's config and modules."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offbeat.errors import InputError
from offbeat.models.recurrent_layers import family_of

# These decoders are pre-norm with RMS norms, and any rotary embedding turns the whole head, by halves.
_LLAMA_LIKE = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
    *("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"),
)
# The tuned path lacks what these settings describe. Each comes with a word that names the classes which use it.
_UNSUPPORTED_SETTINGS = {
    "attention_chunk_size": None,  # `layer_types` names the layers that use it
    "index_topk": "Indexer",
    "keep_window_size": "Attention",
    "lru_width": "Rglru",
    "mamba_d_state": "Mamba",
    "n_recurrent_loops": "Attention",
}


class GatedMlp(NamedTuple):
    """These are the names of the linear layers with which a module computes down(silu(gate(x)) · up(x))."""

    gate_up: tuple[str, ...]  # one layer may hold both, with the gate's half first
    down: str


_GATED_MLPS = GatedMlp(("gate_proj", "up_proj"), "down_proj"), GatedMlp(("input_linear",), "output_linear")


def is_llama_like(module: Any) -> bool:
    """Tell whether whole layers can be fused. A short trial could not show all that a stranger's layer does."""
    return module.config.model_type in _LLAMA_LIKE and _is_built_in(module)


def is_dense_llama_like(architecture: Any) -> bool:
    """Tell from a config alone whether the whole of each layer can be fused, with no experts left over."""
    experts = any(getattr(architecture, name, 0) for name in ("num_experts", "num_local_experts"))
    return architecture.model_type in _LLAMA_LIKE and not experts and not _other_layer_types(architecture)


def _is_built_in(module: Any) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def feed_forwards(layer: Any) -> list[str]:
    """Name the modules of a Llama-like layer whose sum follows attention. Granite may have experts and an MLP."""
    names = ("mlp", "block_sparse_moe", "shared_mlp")
    return [name for name in names if getattr(layer, name, None) is not None]


def rotates(attention: Any) -> bool:
    """Tell whether a Llama-like attention module has a rotary embedding, which every fourth of SmolLM3's lacks."""
    if attention.config.model_type == "granitemoehybrid":
        return attention.config.position_embedding_type == "rope"
    return bool(getattr(attention, "use_rope", True))


def gated_mlp(module: Any) -> GatedMlp | None:
    """Name a module's linear layers if it is a gated MLP."""
    parts = {name for name, _ in module.named_children()} - {"act_fn", "activation"}
    for form in _GATED_MLPS:
        if parts == {*form.gate_up, form.down} and _behaves_like(
            _without_products(module, form), lambda x: torch.nn.functional.silu(x) * x.flip(-1), 8
        ):
            return form
    return None


def _without_products(module: Any, form: GatedMlp) -> Callable[[Tensor], Tensor]:
    """Give a module's forward pass with x for its gate, x reversed for its up, and nothing for its down."""
    two = [lambda x: x, lambda x: x.flip(-1)]
    products = two if len(form.gate_up) == 2 else [lambda x: torch.cat([x, x.flip(-1)], -1)]
    bare = copy.copy(module)
    bare._modules = module._modules | dict(zip(form.gate_up, products, strict=True)) | {form.down: two[0]}
    return functools.partial(type(module).forward, bare)


def is_rms_norm(module: Any) -> bool:
    """Tell whether a module computes weight · x / rms(x)."""
    if not hasattr(module, "variance_epsilon") or [weight.ndim for weight in module.parameters()] != [1]:
        return False
    shape, eps = module.weight.shape, module.variance_epsilon
    same = _behaves_like(module, lambda x: torch.nn.functional.rms_norm(x, shape, module.weight, eps), *shape)
    return same and type(module).forward.__code__.co_argcount == 2


@torch.no_grad()
def _behaves_like(own: Callable[[Tensor], Tensor], known: Callable[[Tensor], Tensor], width: int) -> bool:
    """Compare on rows small and large, so that an epsilon, a mean or a clamp of the module's own would show."""
    probe = torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0)) + 1
    probe *= torch.tensor([[1e-3], [1.0], [100.0]])
    try:
        return bool(((own(probe) - known(probe)).norm(dim=-1) <= 1e-5 * known(probe).norm(dim=-1)).all())
    except (TypeError, RuntimeError):  # it takes other inputs
        return False


def after_head(architecture: Any, logits: Tensor) -> Tensor:
    """Scale and cap raw logits, as Granite, Cohere and Gemma do: a cap of 30 turns 60 into 28.92."""
    if divisor := getattr(architecture, "logits_scaling", None):
        logits = logits.float() / divisor
    if factor := getattr(architecture, "logit_scale", None):
        logits = logits.float() * factor
    if cap := getattr(architecture, "final_logit_softcapping", None):
        logits = torch.tanh(logits.float() / cap) * cap
    return logits


def has_stray_window(architecture: Any) -> bool:
    """Tell whether a config has a window for no layers by name. `generate` would apply it, and `forward` may not."""
    return bool(getattr(architecture, "sliding_window", None)) and not getattr(
        architecture, "layer_types", None
    )


def key_layer(attention: Any) -> int:
    """Name the layer whose keys an attention module reads. Gemma 4's last layers reuse the latest of their type."""
    if not getattr(attention, "is_kv_shared_layer", False):
        return attention.layer_idx
    kinds = attention.config.layer_types
    with_keys = range(len(kinds) - attention.config.num_kv_shared_layers)
    return max(index for index in with_keys if kinds[index] == kinds[attention.layer_idx])


def _other_layer_types(architecture: Any) -> set[str]:
    kinds = set(getattr(architecture, "layer_types", None) or ())
    return kinds - {"attention", "full_attention", "sliding_attention"}


def unsupported_feature(decoder: Any, architecture: Any) -> str | None:
    """Name a feature that the tuned path lacks, and that a short trial would miss or show too faintly.

    A config may hold settings that no layer uses, so a model of transformers' own is judged by its layers. Its
    `dynamic` or `longrope` positions change only past `context_length`, where no sequence goes. What a stranger's
    code does with a setting is unknown, so there the setting alone counts.
    """
    kinds, built_in = _other_layer_types(architecture), _is_built_in(decoder)
    if family := family_of(architecture):
        kinds.discard(family.layer_type)
    if kinds:
        return f"this model has {min(kinds)} layers"
    rope = str(getattr(architecture, "rope_parameters", ""))
    if not built_in and ("'dynamic'" in rope or "'longrope'" in rope):
        return "this model's positions depend on the sequence's length"
    classes = " ".join({type(module).__name__ for module in decoder.modules()})
    for name, word in _UNSUPPORTED_SETTINGS.items():
        if getattr(architecture, name, None) and (not built_in or (word and word in classes)):
            return f"this model uses {name}"
    return None


def end_tokens(*sources: Any) -> frozenset[int]:
    """Collect the end tokens of a tokenizer and a model's configs, which often list more than it does."""
    ends: set[int] = set()
    for source in sources:
        ids = getattr(source, "eos_token_id", None)
        ends.update([] if ids is None else [ids] if isinstance(ids, int) else ids)
    return frozenset(ends)


def position_switch(architecture: Any) -> int | None:
    """Return the length past which `longrope` changes every position of a whole batch, if this model has one."""
    rope = getattr(architecture, "rope_parameters", None) or {}
    for one in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if any(one.get(f"short_{name}") != one.get(f"long_{name}") for name in ("factor", "mscale")):
            key = "original_max_position_embeddings"
            return one.get(key) or getattr(architecture, key, None)
    return None


def context_length(architecture: Any) -> int | None:
    """Return the most tokens over which no log-prob depends on what comes after it or beside it."""
    length = position_switch(architecture) or getattr(architecture, "max_position_embeddings", None)
    return length if length and length > 0 else None  # XLNet writes −1 for no limit


def explain_context(architecture: Any) -> str:
    if switch := position_switch(architecture):
        return (
            f" Past {switch} tokens this model's longrope positions change with the longest sequence in the batch, "
            "so sampler and learner would disagree. To go further, copy long_factor over short_factor in its "
            "config.json."
        )
    return ""


def prompt_limit(architecture: Any, max_tokens: int, key: str = "rollout.max_tokens") -> int | None:
    """Return the longest prompt that leaves room for a whole completion."""
    context = context_length(architecture)
    if context is not None and max_tokens >= context:
        raise InputError(
            f"{key} is {max_tokens}, but the model's whole context is {context} tokens. Lower it."
            + explain_context(architecture)
        )
    return None if context is None else context - max_tokens
