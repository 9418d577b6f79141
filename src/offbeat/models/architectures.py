"""What differs between architectures, as read from a model's transformers config."""

from typing import Any

import torch
from torch import Tensor

from offbeat.errors import InputError


def after_head(architecture: Any, logits: Tensor) -> Tensor:
    """Scale and cap raw logits, as Granite, Cohere and Gemma do: a cap of 30 turns 60 into 28.92."""
    if divisor := getattr(architecture, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(architecture, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(architecture, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def unsupported_feature(architecture: Any) -> str | None:
    """Name a feature that the tuned path lacks, and that a short trial would miss or show too faintly."""
    kinds = set(getattr(architecture, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        return f"this model has {min(kinds)} layers"
    rope = str(getattr(architecture, "rope_parameters", ""))
    if "'dynamic'" in rope or "'longrope'" in rope:
        return "this model's positions depend on the sequence's length"
    for name in ("attention_chunk_size", "index_topk", "keep_window_size", "mamba_d_state", "lru_width"):
        if getattr(architecture, name, None):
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
    return position_switch(architecture) or getattr(architecture, "max_position_embeddings", None)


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
