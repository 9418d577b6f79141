"""Sends weights from the first learner to samplers in buckets, by NCCL between GPUs and by gloo otherwise."""

import contextlib
import datetime
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

BUCKET_BYTES = 2**28
_ALIGNMENT = 64  # bytes, so that any type can be viewed at any tensor's place
_TIMEOUT = datetime.timedelta(minutes=2)  # for one bucket, among workers that have nothing else to do


class BroadcastError(ConnectionError):
    """A broadcast broke off, because of some other member or of the network."""


class BucketLayout(NamedTuple):
    """A bucket's layout says what its bytes mean."""

    size: int
    tensors: dict[str, tuple[int, torch.dtype, torch.Size]]  # each one's first byte, type and shape

    def views(self, bucket: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, (start, dtype, shape) in self.tensors.items():
            yield name, bucket[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def to_buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[BucketLayout, Tensor]]:
    """Copy weights to main memory, in buckets of at most BUCKET_BYTES. A larger tensor gets one to itself."""
    held: dict[str, tuple[int, Tensor]] = {}
    size = 0
    for name, tensor in weights:
        if held and size + tensor.nbytes > BUCKET_BYTES:
            yield _bucket_of(held, size)
            held, size = {}, 0
        held[name] = size, tensor
        size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    if held:
        yield _bucket_of(held, size)


def _bucket_of(held: dict[str, tuple[int, Tensor]], size: int) -> tuple[BucketLayout, Tensor]:
    layout = BucketLayout(size, {name: (start, t.dtype, t.shape) for name, (start, t) in held.items()})
    bucket = torch.empty(size, dtype=torch.uint8, pin_memory=any(t.is_cuda for _, t in held.values()))
    for name, view in layout.views(bucket):
        view.copy_(held[name][1])
    return layout, bucket


class Channel:
    """A channel is a process group whose first member sends. It is apart from FSDP's group and from vLLM's."""

    def __init__(self, store: distributed.Store, name: str, rank: int, size: int, device: str) -> None:
        self.name, self.device = name, device
        with _breaking():
            self.group = _process_group(distributed.PrefixStore(name, store), rank, size, device)

    def send(self, buckets: Iterable[Tensor]) -> None:
        for bucket in buckets:
            self._broadcast(bucket.to(self.device))

    def receive(self, layouts: Sequence[BucketLayout]) -> Iterator[tuple[str, Tensor]]:
        for layout in layouts:
            bucket = torch.empty(layout.size, dtype=torch.uint8, device=self.device)
            self._broadcast(bucket)
            # An engine may keep what it is given, and one small view would keep its whole bucket.
            yield from ((name, view.clone()) for name, view in layout.views(bucket))

    def _broadcast(self, bucket: Tensor) -> None:
        with _breaking():
            self.group.broadcast([bucket]).wait()
            if bucket.is_cuda:  # NCCL's wait holds up only the stream
                torch.cuda.current_stream().synchronize()

    def close(self) -> None:
        """Leave without waiting for the others, which may be gone. Any that wait for this one then fail."""
        self.group.abort()
        del self.group


def _process_group(store: distributed.Store, rank: int, size: int, device: str) -> Any:
    if device != "cuda":
        return distributed.ProcessGroupGloo(store, rank, size, _TIMEOUT)
    options: Any = distributed.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT  # as torch's own `new_group` sets it
    return distributed.ProcessGroupNCCL(store, rank, size, options)


@contextlib.contextmanager
def _breaking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo raises nothing narrower
        raise BroadcastError(str(error)) from None
