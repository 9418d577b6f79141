"""Sends weight buckets, a model's files and a researcher's own functions through Ray's object store."""

import contextlib
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor

from offbeat.algorithms import Method

_BUCKET_BYTES = 2**28
_NEVER_READ = (".bin", ".pt", ".pth", ".onnx", ".gguf", ".h5", ".msgpack")  # other copies of the weights

Packed = tuple[np.ndarray, torch.dtype, torch.Size]


def pack(tensor: Tensor) -> Packed:
    """Turn a tensor into bytes, since Ray moves arrays without pickling their content, and numpy has no bf16."""
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy(), tensor.dtype, tensor.shape


def unpack(packed: Packed) -> Tensor:
    content, dtype, shape = packed
    return torch.from_numpy(content.copy()).view(dtype).view(shape)  # the store's own copy is read-only


def put_tensors(tensors: Iterable[tuple[str, Tensor]]) -> list[ray.ObjectRef]:
    buckets, bucket, size = [], {}, 0
    for name, tensor in tensors:
        bucket[name] = pack(tensor)
        size += tensor.nbytes
        if size >= _BUCKET_BYTES:
            buckets.append(ray.put(bucket))
            bucket, size = {}, 0
    return [*buckets, ray.put(bucket)]


def get_tensors(buckets: Iterable[ray.ObjectRef]) -> Iterator[tuple[str, Tensor]]:
    for bucket in buckets:
        yield from ((name, unpack(packed)) for name, packed in ray.get(bucket).items())


def listing(model: str) -> dict[str, tuple[int, int]]:
    """List the size and time of a model folder's files. Two machines with equal listings share it."""
    folder = Path(model)
    files = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")] if folder.is_absolute() else []
    return {
        str(file.relative_to(folder)): (file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if file.is_file() and file.suffix not in _NEVER_READ
    }


@dataclass(frozen=True)
class ModelFiles:
    """These are a hub id or a folder, and the folder's content if some worker cannot see it."""

    name: str
    buckets: dict[str, list[ray.ObjectRef]] | None = None

    def sent(self) -> "ModelFiles":
        return ModelFiles(self.name, {file: _put_file(Path(self.name, file)) for file in listing(self.name)})

    @contextlib.contextmanager
    def opened(self) -> Iterator[str]:
        if self.buckets is None:
            yield self.name
            return
        with tempfile.TemporaryDirectory(prefix="offbeat-") as folder:
            for name, buckets in self.buckets.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                with Path(folder, name).open("wb") as file:
                    file.writelines(ray.get(bucket) for bucket in buckets)
            yield folder


def _put_file(path: Path) -> list[ray.ObjectRef]:
    with path.open("rb") as file:
        return [ray.put(piece) for piece in iter(lambda: file.read(_BUCKET_BYTES), b"")]


def pickled(method: Method) -> bytes:
    """Pickle a method with the code of its own functions, which other machines could not import."""
    # A partial belongs to functools, so look at the function inside it.
    functions = (getattr(function, "func", function) for function in method.own_functions.values())
    modules: set[Any] = {sys.modules.get(function.__module__) for function in functions} - {None}
    for module in modules:
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        return ray.cloudpickle.dumps(method)
    finally:
        for module in modules:
            ray.cloudpickle.unregister_pickle_by_value(module)
