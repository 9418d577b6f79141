"""Numba compiles these fused CPU kernels once for each machine. Each has a plain twin in torch.

Kernels read and write fp32 or bf16, and always compute in fp32.
"""

import functools
import logging
import types

import torch


def on(device: torch.device) -> types.ModuleType | None:
    """Return the `ops` module if its kernels can run on this device."""
    return _load() if device.type == "cpu" else None


@functools.cache
def _load() -> types.ModuleType | None:
    try:
        from offbeat.kernels import ops

        ops.add_into(torch.zeros(1), torch.zeros(1, dtype=torch.bfloat16))
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        logging.getLogger("offbeat").warning(
            "Going on without the fused CPU kernels, which is slower (%s).", cause
        )
        return None
    return ops
