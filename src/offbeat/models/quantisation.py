"""Holds a frozen base's matrices in 4 or 8 bits, with bitsandbytes, for QLoRA.

Only weights are quantised, and each product unpacks its matrix afresh. LLM.int8 also quantises the inputs, in a
way that depends on the batch, so the sampler and the learner would disagree under it.
"""

import ctypes
import functools
import json
import logging
import mmap
import sys
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from offbeat.errors import InputError
from offbeat.models.wrappers import text_parameters

BLOCK = 64  # this many weights share one fp32 scale
_CHUNK = 2**18  # quantising takes several fp32 copies of this many weights
_RECORD = "base_bits.json"  # beside an adapter, since PEFT's own config has no place for it
_RECORD_VERSION = 1


@functools.cache
def bitsandbytes() -> Any:
    """Import the library. Left alone, it would download a kernel that we never call, or warn that it cannot."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hub_kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes
    except ImportError as error:
        raise InputError(
            f"bitsandbytes cannot be imported ({error}). Run: pip install 'offbeat[bitsandbytes]'"
        ) from error
    finally:
        del sys.modules["kernels"]
        if hub_kernels:
            sys.modules["kernels"] = hub_kernels
    return bitsandbytes


def bytes_per_weight(bits: int) -> float:
    return bits / 8 + 4 / BLOCK


@functools.cache
def _levels(device: torch.device) -> Tensor:
    """These are the values of the 8-bit codes. Within a small block, even steps fit weights best."""
    return (torch.arange(256, device=device) - 128).clamp(min=-127) / 127


def _quantised(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    functional = bitsandbytes().functional
    if bits == 4:
        codes, state = functional.quantize_4bit(values, blocksize=BLOCK, quant_type="nf4")
    else:
        codes, state = functional.quantize_blockwise(values, _levels(values.device), blocksize=BLOCK)
    return codes.flatten(), state.absmax


class QuantisedLinear(nn.Module):
    """A linear layer turns into this in place, so that its adapter and its name stay as they were."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    bits: int
    shape: torch.Size  # [outputs, inputs]
    compute_dtype: torch.dtype
    plain_class: type

    def matrix(self) -> Tensor:
        ops, dtype = torch.ops.bitsandbytes, self.compute_dtype
        if self.bits == 4:
            return ops.dequantize_4bit(self.codes[:, None], self.scales, BLOCK, "nf4", self.shape, dtype)
        values = ops.dequantize_blockwise(self.codes, self.scales, _levels(self.codes.device), BLOCK, dtype)
        return values.view(self.shape)

    @property
    def weight(self) -> Tensor:
        return self.matrix().T if self.plain_class is Conv1D else self.matrix()

    def forward(self, inputs: Tensor) -> Tensor:
        return _Product.apply(inputs.to(self.compute_dtype), self)


class _Product(torch.autograd.Function):
    """Unpacks the matrix again on the way back, since keeping it would keep the whole model unpacked."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantisedLinear) -> Tensor:
        ctx.layer = layer
        return nn.functional.linear(inputs, layer.matrix(), layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.layer.matrix(), None


def quantisable(model: Any) -> list[Any]:
    """List the text decoder's own linear layers. The output layer stays whole, as is usual in QLoRA."""
    text = {id(weight) for weight in text_parameters(model).values()}
    return [
        layer
        for name, layer in model.named_modules()
        if (type(layer) in (nn.Linear, Conv1D) or type(layer).__name__ == "FalconLinear")
        and id(layer.weight) in text
        and layer.weight is not getattr(model.get_output_embeddings(), "weight", None)
        and ".lora_" not in name
        and not any(size % 2 for size in layer.weight.shape)  # two codes share a byte
    ]


@torch.no_grad()
def quantise(model: Any, bits: int, dtype: torch.dtype, device: torch.device) -> None:
    """Quantise a model's linear layers one at a time, onto `device`. They will compute in `dtype`."""
    for layer in quantisable(model):
        weight = layer._parameters.pop("weight")
        matrix = weight.T if type(layer) is Conv1D else weight
        parts = [_quantised(part.to(device).float(), bits) for part in matrix.flatten().split(_CHUNK)]
        for name, pieces in zip(("codes", "scales"), zip(*parts, strict=True), strict=True):
            layer.register_buffer(name, torch.cat(pieces))
        layer.bits, layer.shape, layer.compute_dtype = bits, matrix.shape, dtype
        layer.plain_class, layer.__class__ = type(layer), QuantisedLinear
        _page_out(weight)
    for weight in model.parameters():  # they were loaded in their stored type
        weight.data = weight.data if weight.dtype == dtype else weight.data.float()


def _page_out(tensor: Tensor) -> None:
    """Tell Linux to drop the pages of a tensor that is mapped from a file, which stays open for the others."""
    if sys.platform == "linux" and tensor.is_cpu:
        madv_pageout, skipped = 21, -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), max(tensor.nbytes - skipped, 0)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), madv_pageout)


def quantised_layers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, QuantisedLinear)]


def dequantise(model: Any) -> None:
    """Give each quantised layer back its class, and a plain weight with the values that it computed with."""
    for layer in quantised_layers(model):
        weight = nn.Parameter(layer.weight.contiguous(), requires_grad=False)
        del layer.codes, layer.scales
        layer.__class__ = layer.plain_class
        layer.weight = weight


def record_bits(model: Any, folder: Path) -> None:
    """Note beside an adapter that its base was quantised, since it fits that base better than the original."""
    if layers := quantised_layers(model):
        record = {"format_version": _RECORD_VERSION, "base_bits": layers[0].bits}
        (folder / _RECORD).write_text(json.dumps(record) + "\n")


def recorded_bits(adapter: str | None) -> Literal[4, 8] | None:
    if not adapter or not (file := Path(adapter, _RECORD)).is_file():
        return None
    record = json.loads(file.read_bytes())
    if (version := record.get("format_version", 1)) > _RECORD_VERSION:
        raise InputError(f"{file} has format_version {version}, which needs a newer offbeat.")
    return record["base_bits"]
