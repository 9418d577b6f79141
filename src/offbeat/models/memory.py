"""Sets memory budgets from the model's size and the device's total memory alone, so that reruns batch alike."""

from typing import Any, NamedTuple

import torch

from offbeat.config.parts import LearnerSettings, MemoryUse, ModelSettings, SamplerSettings
from offbeat.models import quantisation
from offbeat.models.architectures import is_dense_llama_like
from offbeat.models.hardware import choose_device, choose_dtype
from offbeat.models.model import LanguageModel
from offbeat.models.recurrent_layers import family_of

GIB = 2**30
LOGITS_PER_CHUNK = {"cpu": 2**24, "mps": 2**23, "cuda": 2**27}
RECOMPUTE_ABOVE = 2  # `gradient_checkpointing: auto` starts at this many times `micro_batch_tokens`


class WeightCounts(NamedTuple):
    total: int
    trained: int  # in this process, so none where it only samples
    quantised: int


def count_weights(model: LanguageModel) -> WeightCounts:
    sizes = {name: weight.numel() for name, weight in model.module.named_parameters()}
    trained = sum(sizes[name] for name in model.trained) if model.trainable else 0
    layers = [one for one in model.module.modules() if isinstance(one, quantisation.QuantisedLinear)]
    quantised = sum(layer.shape.numel() for layer in layers)
    return WeightCounts(sum(sizes.values()) + quantised, trained, quantised)


def count_layers(architecture: Any) -> int:
    return getattr(architecture, "num_hidden_layers", 1)


def _by_layer(architecture: Any) -> list[Any]:
    """List each layer's config, since some models, such as Gemma 4, size their layers differently."""
    differ = getattr(architecture, "is_heterogeneous", False)
    return list(architecture.per_layer_config) if differ else [architecture] * count_layers(architecture)


def kv_bytes_per_token(architecture: Any, dtype: torch.dtype) -> int:
    layers, family = _by_layer(architecture), family_of(architecture)
    layers = layers[: len(layers) - (getattr(architecture, "num_kv_shared_layers", 0) or 0)]
    if family:
        layers = [
            one
            for one, kind in zip(layers, architecture.layer_types, strict=True)
            if kind != family.layer_type
        ]
    numbers = 0
    for layer in layers:
        heads = getattr(layer, "num_attention_heads", 1)
        size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        if getattr(layer, "kv_lora_rank", None):  # latent attention is cached after it is expanded
            numbers += heads * (layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim)
        else:
            numbers += 2 * size * (getattr(layer, "num_key_value_heads", None) or heads)
    return numbers * dtype.itemsize


def activation_bytes_per_token(model: ModelSettings, learner: LearnerSettings, architecture: Any) -> int:
    """Estimate what the backward pass keeps. Unfused, autocast keeps many values in both types."""
    width, device = architecture.hidden_size, choose_device(model.device)
    sizes = [getattr(layer, "intermediate_size", None) for layer in _by_layer(architecture)]
    inner = sum(size if isinstance(size, int) else 4 * width for size in sizes)
    fusing = (
        device.type == "cpu" and learner.speed.path == "auto" and not (model.lora or learner.memory.cluster)
    )
    if fusing and is_dense_llama_like(architecture):
        return 8 * width * len(sizes) + choose_dtype(model.dtype, device).itemsize * (
            6 * width * len(sizes) + 2 * inner
        )
    return 4 * (10 * width * len(sizes) + 4 * inner)


def lasting_bytes(model: ModelSettings, use: MemoryUse, counts: WeightCounts) -> dict[str, float]:
    """Give the parts that stay in memory for the whole run."""
    (total, trained, quantised), dtype = counts, choose_dtype(model.dtype, choose_device(model.device))
    frozen = (total - quantised) * dtype.itemsize
    frozen += int(quantised * quantisation.bytes_per_weight((model.lora and model.lora.base_bits) or 0))
    return {
        "weights": frozen + 4 * trained if model.lora or not trained else 4 * total,
        "optimiser": (2 + 8 / 256 if use.optimiser == "adamw-8bit" else 8) * trained,
        "bf16 copy": 2 * trained if dtype == torch.bfloat16 else 0,
        "starting weights": dtype.itemsize * trained if use.reference else 0,
    }


def logits_bytes(device_type: str) -> int:
    return (3 if device_type == "cpu" else 6) * 4 * LOGITS_PER_CHUNK[device_type]


def _gpu_budget(
    model: ModelSettings, use: MemoryUse, counts: WeightCounts | None, gradients: bool
) -> int | None:
    """Give the room for the engine's cache, or for activations beside the gradients. None means no GPU.

    Sampler and learner take turns, so each may have all that the lasting parts leave of nine tenths of the GPU.
    """
    if (device := choose_device(model.device)).type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device).total_memory
    if counts is None or use.cluster:
        return gpu // 4
    usable = 0.9 * gpu - logits_bytes("cuda")
    left = int(usable - sum(lasting_bytes(model, use, counts).values()) - 4 * counts.trained * gradients)
    if use.other_models:  # they and their caches need room too
        left = min(left // 2, gpu // 4)
    return max(left, gpu // 64)


def micro_batch_tokens(
    model: ModelSettings, learner: LearnerSettings, architecture: Any, counts: WeightCounts
) -> int:
    if learner.optim.micro_batch_tokens:
        return learner.optim.micro_batch_tokens
    gpu = _gpu_budget(model, learner.memory, counts, gradients=True)
    fitting = (gpu or 3 * GIB // 4) // activation_bytes_per_token(model, learner, architecture)
    return min(max(fitting, 256), 16384 if gpu else 4096)


def cache_bytes(model: ModelSettings, sampler: SamplerSettings, counts: WeightCounts | None = None) -> int:
    if sampler.cache_gib:
        return int(sampler.cache_gib * GIB)
    return _gpu_budget(model, sampler.memory, counts, gradients=False) or 3 * GIB // 2
