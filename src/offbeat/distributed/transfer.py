"""Sends files, single tensors and a researcher's own functions through Ray, a bounded piece at a time."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor

from offbeat.algorithms import Loss
from offbeat.algorithms.own import OwnFunction

PIECE_BYTES = 2**24
_NEVER_READ = (".bin", ".pt", ".pth", ".onnx", ".gguf", ".h5", ".msgpack")  # other copies of the weights

Packed = tuple[np.ndarray, torch.dtype, torch.Size]


def pack(tensor: Tensor) -> Packed:
    """Turn a tensor into bytes, since Ray moves arrays without pickling their content, and numpy has no bf16."""
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy(), tensor.dtype, tensor.shape


def unpack(packed: Packed) -> Tensor:
    content, dtype, shape = packed
    return torch.from_numpy(content.copy()).view(dtype).view(shape)  # the store's own copy is read-only


def listing(model: str) -> dict[str, tuple[int, int]]:
    """List the size and time of a model folder's files. Two machines with equal listings share it."""
    folder = Path(model)
    files = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")] if folder.is_absolute() else []
    return {
        str(file.relative_to(folder)): (file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if file.is_file() and file.suffix not in _NEVER_READ
    }


def piece_starts(size: int) -> range:
    """Say where each piece of a file starts. An empty file has one too."""
    return range(0, max(size, 1), PIECE_BYTES)


def read_piece(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(PIECE_BYTES)


def append_piece(path: Path, piece: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(piece)


def pickled(loss: Loss) -> bytes:
    """Pickle a loss with the code of a user's own functions, which other machines could not import."""
    own = (one.function.func for one in vars(loss).values() if isinstance(one, OwnFunction))
    functions = (getattr(function, "func", function) for function in own)  # a partial belongs to functools
    modules: set[Any] = {sys.modules.get(function.__module__) for function in functions} - {None}
    for module in modules:
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        return ray.cloudpickle.dumps(loss)
    finally:
        for module in modules:
            ray.cloudpickle.unregister_pickle_by_value(module)
