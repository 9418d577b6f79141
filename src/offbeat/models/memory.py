"""Sets memory budgets from the model's size and the device's total memory, so that reruns batch alike.

A GPU's free memory counts only where something else has taken a part of it.
"""

import os
from typing import Any, Literal, NamedTuple

import torch

from offbeat.config.parts import LearnerSettings, MemoryUse, ModelSettings, SamplerSettings
from offbeat.models import quantisation
from offbeat.models.adapters import count_adapter_weights
from offbeat.models.architectures import is_dense_llama_like
from offbeat.models.hardware import choose_device, choose_dtype
from offbeat.models.loading import skeleton
from offbeat.models.model import LanguageModel
from offbeat.models.recurrent_layers import family_of
from offbeat.models.wrappers import text_parameters

GIB = 2**30
LOGITS_PER_CHUNK = {"cpu": 2**24, "mps": 2**23, "cuda": 2**27}
RECOMPUTE_ABOVE = 2  # `gradient_checkpointing: auto` starts at this many times `micro_batch_tokens`
_FEW_TOKENS = (
    1024  # a GPU's pass with fewer spends more on the weights and on launches than recomputing costs
)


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


def count_unloaded(settings: ModelSettings) -> WeightCounts:
    model = skeleton(settings)
    weights = sum(parameter.numel() for parameter in model.parameters())
    if settings.lora is None:
        return WeightCounts(weights, sum(weight.numel() for weight in text_parameters(model).values()), 0)
    quantised = quantisation.quantisable(model) if settings.lora.base_bits else []
    adapters = count_adapter_weights(model, settings)
    return WeightCounts(weights, adapters, sum(layer.weight.numel() for layer in quantised))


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


def recomputed_bytes_per_token(model: ModelSettings, learner: LearnerSettings, architecture: Any) -> int:
    """Estimate the same under gradient checkpointing: every layer's input, and all of one layer."""
    whole, layers = activation_bytes_per_token(model, learner, architecture), count_layers(architecture)
    return whole // layers + 4 * layers * architecture.hidden_size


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


def _own_gpu_bytes() -> int:
    """Give the GPU's size, or this run's share of it where a sweep puts several on one."""
    return torch.cuda.get_device_properties().total_memory // int(os.environ.get("OFFBEAT_RUNS_PER_GPU", 1))


def free_gpu_bytes() -> int:
    """Count the bytes that this process could still allocate, with those that torch keeps for it."""
    allocated = torch.cuda.memory_allocated()
    return min(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved(), _own_gpu_bytes()) - allocated


def _gpu_budget(
    model: ModelSettings, use: MemoryUse, counts: WeightCounts | None, gradients: bool
) -> int | None:
    """Give the room for the engine's cache, or for activations beside the gradients. None means no GPU.

    Sampler and learner take turns, so each may have all that the lasting parts leave of nine tenths of the GPU.
    """
    if choose_device(model.device).type != "cuda":
        return None
    gpu, left = _own_gpu_bytes(), _own_gpu_bytes() // 4
    passing = logits_bytes("cuda") + (4 * counts.trained if counts and gradients and not use.cluster else 0)
    if counts and not (use.cluster if gradients else use.colocated):
        left = int(0.9 * gpu - sum(lasting_bytes(model, use, counts).values()) - passing)
        if use.other_models:  # they and their caches need room too
            left = min(left // 2, gpu // 4)
    step = gpu // 64  # a coarse one, so that small changes in what others take change no batch
    return max(min(left, (free_gpu_bytes() - passing - gpu // 32) // step * step), step)


def is_cramped(
    model: ModelSettings, learner: LearnerSettings, architecture: Any, counts: WeightCounts
) -> bool:
    """Tell whether automatic passes on a GPU would be too short, if they kept all their activations."""
    gpu = None if learner.optim.micro_batch_tokens else _gpu_budget(model, learner.memory, counts, True)
    return gpu is not None and gpu < _FEW_TOKENS * activation_bytes_per_token(model, learner, architecture)


class Passes(NamedTuple):
    tokens: int  # in a micro-batch
    recompute: bool | Literal["auto"]


def size_passes(
    model: ModelSettings, learner: LearnerSettings, architecture: Any, counts: WeightCounts
) -> Passes:
    recompute = learner.optim.gradient_checkpointing
    if learner.optim.micro_batch_tokens:
        return Passes(learner.optim.micro_batch_tokens, recompute)
    gpu, per_token = _gpu_budget(model, learner.memory, counts, gradients=True), activation_bytes_per_token
    if recompute and is_cramped(model, learner, architecture, counts):
        recompute, per_token = True, recomputed_bytes_per_token
    fitting = (gpu or 3 * GIB // 4) // per_token(model, learner, architecture)
    return Passes(min(max(fitting, 256), 16384 if gpu else 4096), recompute)


def cache_bytes(model: ModelSettings, sampler: SamplerSettings, counts: WeightCounts | None = None) -> int:
    if sampler.cache_gib:
        return int(sampler.cache_gib * GIB)
    return _gpu_budget(model, sampler.memory, counts, gradients=False) or 3 * GIB // 2
