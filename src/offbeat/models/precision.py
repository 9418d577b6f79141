"""Casts to 16 bits without losing the update, and keeps attention scores in fp32.

bf16's spacing near 0.02 is 1.2e-4 and a step moves a weight by about 1e-6, so rounding to the nearest value hides
the update. Dithering adds a fixed number u in [0, 2¹⁶) to a weight's fp32 bits and drops the low 16. The mean is
then exact, and a weight that bf16 can hold stays as it is.
"""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from offbeat import kernels
from offbeat.seeds import derive_seed

# u repeats after this many weights, so that its table stays in the CPU's cache. A prime lines up with no row width.
_PERIOD = 131_071


@functools.cache
def _noise(device: torch.device) -> Tensor:
    """Return two periods of u, so that a period from any offset is one slice."""
    period = np.frombuffer(hashlib.shake_128(b"offbeat dither").digest(2 * _PERIOD), "<u2")
    return torch.from_numpy(np.tile(period.astype(np.int32), 2)).to(device)


def _noise_for(name: str, device: torch.device, start: int = 0) -> Tensor:
    """Return one period of u for a parameter, beginning with its weight at index `start`."""
    offset = (derive_seed("dither", name.replace(".base_layer", "")) + start) % _PERIOD
    return _noise(device)[offset : offset + _PERIOD]


def dither(weight: Tensor, name: str, start: int = 0, out: Tensor | None = None) -> Tensor:
    """Cast a weight to bf16. 1 + 2⁻¹⁰ becomes 1 + 2⁻⁷ in one place out of eight, and 1 in the others.

    u depends only on the name and on the index in the whole tensor, which for a shard begins at `start`.
    """
    out = torch.empty(weight.shape, dtype=torch.bfloat16, device=weight.device) if out is None else out
    noise = _noise_for(name, weight.device, start)
    if not weight.is_cpu:  # a GPU prefers a few large kernels
        noise = noise.repeat(min(weight.numel() // _PERIOD + 1, 256))
    bits, halves = weight.detach().float().flatten().view(torch.int32), out.view(-1).view(torch.int16)
    if ops := kernels.on(weight.device):
        ops.dither(bits, noise, halves)
        return out
    for part, result in zip(bits.split(len(noise)), halves.split(len(noise)), strict=True):
        result.copy_((part + noise[: len(part)]).bitwise_right_shift_(16))
    return out


def _dither_to_fp16(weight: Tensor, name: str) -> Tensor:
    """Cast a weight to fp16, which drops 13 bits where bf16 drops 16."""
    bits = weight.detach().float().flatten().view(torch.int32)
    noise = _noise_for(name, weight.device).repeat(len(bits) // _PERIOD + 1)[: len(bits)] >> 3
    return ((bits + noise) >> 13 << 13).view(torch.float32).half().view(weight.shape)


def cast(weight: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """Return a weight in `dtype`, dithered if that has 16 bits."""
    if dtype in (weight.dtype, torch.float32):
        return weight.detach().to(dtype)
    return dither(weight, name) if dtype == torch.bfloat16 else _dither_to_fp16(weight, name)


@torch.no_grad()
def dither_into(parameter: Tensor, master: Tensor, name: str) -> None:
    """Overwrite a parameter of either type with its dithered master. Each learner does its own shard."""
    start = 0
    if hasattr(master, "to_local"):
        mesh: Any = master.device_mesh  # type: ignore[attr-defined]
        start = mesh.get_local_rank() * -(-len(master) // mesh.size()) * math.prod(master.shape[1:])
        parameter, master = parameter.to_local(), master.to_local()  # type: ignore[attr-defined]
    if parameter.dtype == torch.bfloat16:
        dither(master, name, start, out=parameter.detach())
    else:
        parameter.copy_(dither(master, name, start))


def narrow(parameter: nn.Parameter, name: str) -> None:
    """Give a parameter its bf16 values. Vectors hold theirs in fp32, as the residual stream does."""
    values = cast(parameter, name, torch.bfloat16)
    parameter.data = values if parameter.ndim > 1 else values.float()
    if parameter.requires_grad:
        parameter.grad_dtype = torch.float32


@contextlib.contextmanager
def holding(values: dict[Any, Tensor]) -> Iterator[None]:
    """Let parameters hold other values, perhaps of another type, for a while."""
    before = {parameter: parameter.data for parameter in values}
    try:
        for parameter, data in values.items():
            parameter.data = data
        yield
    finally:
        for parameter, data in before.items():
            parameter.data = data


def keep_sums_in_fp32(model: Any) -> None:
    """Keep a bf16 model's residual stream, rotary embeddings and attention scores in fp32."""
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.float())
    if model.config._attn_implementation == "eager":  # the fused kernels do so already
        for module in model.modules():
            if type(module).__name__.endswith("Attention"):
                module.forward = functools.partial(_with_fp32_scores, module.forward)


def _with_fp32_scores(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if "plan" in options:
        return forward(*arguments, **options)
    with _Fp32Products():
        return forward(*arguments, **options)


class _Fp32Products(TorchFunctionMode):
    """Computes batched products, such as q·k, in fp32. Qwen2's reach the thousands, where bf16 rounds by units."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in ("matmul", "__matmul__", "bmm", "baddbmm", "einsum"):
            return func(*args, **kwargs or {})

        def wide(value: Any) -> Any:  # rounded first, as the cache and the fused kernels have it
            return value.bfloat16().float() if isinstance(value, Tensor) else value

        if func.__name__ == "baddbmm":  # its first term is a bias on the scores, such as ALiBi
            func, args = functools.partial(func, args[0].float()), args[1:]
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return func(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})
