"""Writes safetensors files in the background, and hashes them on the way, while the tensors go on being used."""

import hashlib
import json
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import psutil
import torch

T = TypeVar("T")

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Stored(Protocol):
    """A file can hold a tensor, or a stand-in like this for one on other machines."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def cpu(self) -> torch.Tensor: ...


class Saving(Protocol):
    """These are files on their way to the disk. Any thread may wait for them."""

    def result(self) -> dict[str, str]:
        """Wait, and return each file's SHA-256. A write that failed raises OSError."""

    def abandon(self) -> None:
        """Have `result` give up soon."""


def in_background(work: Callable[[], T]) -> Future[T]:
    thread = ThreadPoolExecutor(1, "offbeat-checkpoint")
    future = thread.submit(work)
    thread.shutdown(wait=False)
    return future


def spare_memory() -> int:
    """Count the bytes of main memory that this process can still take, within its container's limit."""
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.is_file()]
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(int(one) - used for one in limits if one.isdigit())])


def _itemsize(tensor: Stored) -> int:
    return 1 if tensor.dtype == torch.uint8 else 4  # all but bytes are stored in fp32


def _size(tensor: Stored) -> int:
    return _itemsize(tensor) * math.prod(tensor.shape)


def _in_main_memory(tensor: Stored) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_cpu


def _header(tensors: Mapping[str, Stored], metadata: dict[str, str] | None) -> bytes:
    """Describe tensors that follow each other in this order. The library cannot hash what it writes."""
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in tensors.items():
        kind, start, end = "U8" if _itemsize(tensor) == 1 else "F32", end, end + _size(tensor)
        entries[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@dataclass
class _Slot:
    tensor: Stored | None  # until it is written
    lock: threading.Lock = field(default_factory=threading.Lock)


class Writing:
    """Writes tensors into a folder as they are now. Their owner must call `let_go` before it changes them.

    Tensors in main memory are written from where they lie. Others are copied there first or, if there is no
    room for that, written one at a time before the caller goes on.
    """

    def __init__(
        self,
        folder: Path,
        files: Mapping[str, Mapping[str, Stored]],
        metadata: Mapping[str, dict[str, str]] | None = None,
    ) -> None:
        self._folder, self._abandoned, self._copied = folder, False, False
        self._files: dict[str, tuple[bytes, list[_Slot]]] = {}
        for file, named in files.items():
            order = sorted(named, key=lambda name: (-_itemsize(named[name]), name))  # which aligns them all
            held = {n: t.detach() if isinstance(t := named[n], torch.Tensor) else t for n in order}
            self._files[file] = _header(held, (metadata or {}).get(file)), list(map(_Slot, held.values()))
        if all(_in_main_memory(t) for named in files.values() for t in named.values()) or self._copy_rest():
            self.future = in_background(self._write)
        else:
            self.future = Future()
            self.future.set_result(self._write())

    def result(self) -> dict[str, str]:
        return self.future.result()

    def abandon(self) -> None:
        self._abandoned = True

    def let_go(self) -> None:
        """Copy the tensors that are not written yet or, if there is no room for that, wait until they are."""
        if not (self._copied or self.future.done() or self._copy_rest()):
            self.future.exception()

    def _slots(self) -> list[_Slot]:
        return [slot for _, own in self._files.values() for slot in own]

    def _copy_rest(self) -> bool:
        slots = self._slots()
        # Training and the other learners on this machine need room too.
        if 2 * sum(_size(t) for slot in slots if (t := slot.tensor) is not None) > spare_memory():
            return False
        for slot in reversed(slots):  # the writer works from the other end
            with slot.lock:
                if (tensor := slot.tensor) is not None:
                    slot.tensor = tensor.cpu().clone() if _in_main_memory(tensor) else tensor.cpu()
        self._copied = True
        return True

    def _write(self) -> dict[str, str]:
        try:
            return {
                file: self._write_file(self._folder / file, *parts) for file, parts in self._files.items()
            }
        finally:
            for slot in self._slots():  # after a failure too, the copies must go
                with slot.lock:
                    slot.tensor = None

    def _write_file(self, path: Path, header: bytes, slots: list[_Slot]) -> str:
        digest = hashlib.sha256(header)
        with path.open("wb") as file:
            file.write(header)
            for slot in slots:
                if self._abandoned:
                    raise CancelledError
                with slot.lock:
                    assert slot.tensor is not None
                    tensor, slot.tensor = slot.tensor.cpu(), None
                    content: Any = (tensor if _itemsize(tensor) == 1 else tensor.float()).contiguous().numpy()
                    digest.update(content)
                    file.write(content)
                    del tensor, content
        return digest.hexdigest()
