"""Write a safetensors file one tensor at a time. The library's own writer needs them all in memory at once."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor


class Stored(Protocol):
    """A float32 tensor, or a stand-in for one that lies on other machines."""

    @property
    def shape(self) -> torch.Size: ...

    def cpu(self) -> Tensor: ...

    def copy_(self, source: Tensor, /) -> Any: ...


def write_tensors(path: Path, tensors: Mapping[str, Stored]) -> str:
    """Returns the file's SHA-256."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in _pieces(tensors):
            file.write(piece)
            digest.update(piece)
    return digest.hexdigest()


def _pieces(tensors: Mapping[str, Stored]) -> Iterator[bytes | memoryview]:
    index, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 4 * math.prod(tensor.shape)
        index[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)  # so that the numbers are aligned
    yield len(header).to_bytes(8, "little") + header
    for tensor in tensors.values():
        yield tensor.cpu().detach().flatten().numpy().astype("<f4", order="C", copy=False).data
