"""Sets memory budgets from the model's size and the device's total memory alone, so that reruns batch alike."""

import dataclasses
from typing import Any, NamedTuple

import torch

from offbeat.config import Config
from offbeat.config.schema import LONGEST_AUTO_INTERVAL
from offbeat.models import quantisation
from offbeat.models.adapters import count_adapter_weights
from offbeat.models.architectures import DENSE_LLAMA_LIKE
from offbeat.models.hardware import choose_device, choose_dtype
from offbeat.models.loading import skeleton
from offbeat.models.model import LanguageModel
from offbeat.models.recurrent_layers import family_of, state_bytes
from offbeat.models.wrappers import text_parameters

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


def _gpu_bytes(config: Config) -> int | None:
    device = choose_device(config.device)
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def _layers(architecture: Any) -> int:
    return getattr(architecture, "num_hidden_layers", 1)


def _by_layer(architecture: Any) -> list[Any]:
    """List each layer's config, since some models, such as Gemma 4, size their layers differently."""
    differ = getattr(architecture, "is_heterogeneous", False)
    return list(architecture.per_layer_config) if differ else [architecture] * _layers(architecture)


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


def _activation_bytes_per_token(config: Config, architecture: Any) -> int:
    """Estimate what the backward pass keeps. Unfused, autocast keeps many values in both types."""
    width, device = architecture.hidden_size, choose_device(config.device)
    sizes = [getattr(layer, "intermediate_size", None) for layer in _by_layer(architecture)]
    inner = sum(size if isinstance(size, int) else 4 * width for size in sizes)
    fusing = device.type == "cpu" and config.speed.path == "auto" and not (config.lora or config.cluster)
    if fusing and getattr(architecture, "model_type", None) in DENSE_LLAMA_LIKE:
        return 8 * width * len(sizes) + choose_dtype(config.dtype, device).itemsize * (
            6 * width * len(sizes) + 2 * inner
        )
    return 4 * (10 * width * len(sizes) + 4 * inner)


def _lasting_bytes(config: Config, counts: WeightCounts) -> dict[str, float]:
    """Give the parts that stay in memory for the whole run."""
    (total, trained, quantised), dtype = counts, choose_dtype(config.dtype, choose_device(config.device))
    frozen = (total - quantised) * dtype.itemsize
    frozen += int(quantised * quantisation.bytes_per_weight((config.lora and config.lora.base_bits) or 0))
    return {
        "weights": frozen + 4 * trained if config.lora or not trained else 4 * total,
        "optimiser": (2 + 8 / 256 if config.optim.name == "adamw-8bit" else 8) * trained,
        "bf16 copy": 2 * trained if dtype == torch.bfloat16 else 0,
        "starting weights": dtype.itemsize * trained if config.needs_reference_model else 0,
    }


def _logits_bytes(device_type: str) -> int:
    return (3 if device_type == "cpu" else 6) * 4 * LOGITS_PER_CHUNK[device_type]


def _gpu_budget(config: Config, counts: WeightCounts | None, gradients: bool) -> int | None:
    """Give the room for the engine's cache, or for activations beside the gradients. None means no GPU.

    Sampler and learner take turns, so each may have all that the lasting parts leave of nine tenths of the GPU.
    """
    gpu = _gpu_bytes(config)
    if gpu is None or counts is None or config.cluster:
        return gpu and gpu // 4
    usable = 0.9 * gpu - _logits_bytes("cuda")
    left = int(usable - sum(_lasting_bytes(config, counts).values()) - 4 * counts.trained * gradients)
    if config.mel and config.mel.analyst:  # a second model and its cache need room too
        left = min(left // 2, gpu // 4)
    return max(left, gpu // 64)


def micro_batch_tokens(config: Config, architecture: Any, counts: WeightCounts) -> int:
    if config.optim.micro_batch_tokens:
        return config.optim.micro_batch_tokens
    gpu = _gpu_budget(config, counts, gradients=True)
    fitting = (gpu or 3 * GIB // 4) // _activation_bytes_per_token(config, architecture)
    return min(max(fitting, 256), 16384 if gpu else 4096)


def cache_bytes(config: Config, counts: WeightCounts | None = None) -> int:
    if config.rollout.cache_gib:
        return int(config.rollout.cache_gib * GIB)
    return _gpu_budget(config, counts, gradients=False) or 3 * GIB // 2


def _count_unloaded(config: Config) -> WeightCounts:
    model = skeleton(config)
    weights = sum(parameter.numel() for parameter in model.parameters())
    if config.lora is None:
        return WeightCounts(weights, sum(weight.numel() for weight in text_parameters(model).values()), 0)
    quantised = quantisation.quantisable(model) if config.lora.base_bits else []
    adapters = count_adapter_weights(model, config)
    return WeightCounts(weights, adapters, sum(layer.weight.numel() for layer in quantised))


def estimate_memory(config: Config, architecture: Any, longest_prompt: int) -> dict[str, float]:
    """Estimate the GiB of each part, for one process or for each learner of a cluster.

    On a CPU the total adds the sampler's and the learner's parts, since the allocator may keep both.
    """
    if config.cluster:  # the driver need not have the workers' GPUs
        config = dataclasses.replace(config, device="auto" if config.device == "cuda" else config.device)
    weights, trained, quantised = counts = _count_unloaded(config)
    rollout, schedule, device = config.rollout, config.schedule, choose_device(config.device)
    dtype = choose_dtype(config.dtype, device)
    longest = longest_prompt + rollout.max_tokens
    if config.mel:
        longest += rollout.max_tokens + config.mel.max_tokens
    budget, per_token = (
        micro_batch_tokens(config, architecture, counts),
        _activation_bytes_per_token(config, architecture),
    )
    recompute = config.optim.gradient_checkpointing
    kept = max(budget, min(longest, RECOMPUTE_ABOVE * budget) if recompute == "auto" else longest)
    recomputed = max(budget, longest) * (
        per_token / _layers(architecture) + 4 * _layers(architecture) * architecture.hidden_size
    )
    interval = (
        min(LONGEST_AUTO_INTERVAL, config.steps)
        if schedule.sync_interval == "auto"
        else schedule.sync_interval
    )
    together = config.steps if schedule.offline else interval + schedule.sync_offset
    sequences = together * rollout.prompts * rollout.group_size
    parts = {
        "libraries": 0.7 * GIB,
        **_lasting_bytes(config, counts),
        "gradients, or the sampler's weights": max(4 * trained, (weights - quantised) * dtype.itemsize),
        "activations": (recomputed if recompute is True else max(kept * per_token, recomputed))
        + _logits_bytes(device.type),
        "sampler's cache": min(
            cache_bytes(config, counts),
            sequences * (longest * kv_bytes_per_token(architecture, dtype) + state_bytes(architecture)),
        ),
    }
    if config.cluster:
        parts = _on_a_learner(
            parts, 4 * trained, config.cluster.learners, _gathered_share(architecture, weights)
        )
        if config.cluster.colocate and rollout.engine != "vllm":  # vLLM's wait in main memory
            parts["sampler's weights"] = (weights - quantised) * dtype.itemsize
    total = sum(parts.values())
    if device.type == "cuda" and not config.cluster:  # the cache is gone before the learner starts
        total -= min(parts["sampler's cache"], parts["activations"] + 4 * trained)
    return {name: size / GIB for name, size in (parts | {"total": total}).items()}


def _gathered_share(architecture: Any, weights: int) -> float:
    """Return the share of a sharded model that a pass holds in full: its two ends, and two layers."""
    tied = getattr(architecture, "tie_word_embeddings", False)
    outer = (1 if tied else 2) * architecture.vocab_size * architecture.hidden_size / weights
    return outer + 2 * (1 - outer) / _layers(architecture)


def _on_a_learner(
    alone: dict[str, float], gradients: float, learners: int, gathered: float
) -> dict[str, float]:
    start = alone["starting weights"]
    if start and learners > 1:  # a whole second model, even under adapters
        start += alone["weights"] - gradients
    shared = {"weights": alone["weights"], "optimiser": alone["optimiser"], "gradients": gradients}
    shared["bf16 copy"] = alone["bf16 copy"] * min(learners, 2)  # FSDP keeps its shards in fp32
    parts = {name: size / learners for name, size in (shared | {"starting weights": start}).items()}
    if learners > 1:
        parts["gathered layers"] = gathered * (alone["weights"] + gradients)
    return {"libraries": alone["libraries"]} | parts | {"activations": alone["activations"]}
