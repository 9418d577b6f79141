"""Lets each learner write and read its own rows of a checkpoint, in a folder that all of them see."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.distributed import checkpoint
from torch.distributed.tensor import DTensor

from offbeat.runs import checkpoints
from offbeat.runs.files import sha256

Tensors = Mapping[str, Mapping[str, Tensor]]  # by the stem of their files, and by name


def write_own(folder: Path, tensors: Tensors) -> dict[str, str]:
    """Write this learner's share, and return its files' SHA-256. If one learner fails, all raise OSError."""
    for stem, named in tensors.items():
        groups = checkpoints.grouped(named, checkpoints.SHARD_BYTES * distributed.get_world_size())
        files = {name: number for number, group in enumerate(groups, 1) for name in group}
        # The default writer keeps its metadata in a pickle. This one keeps it in the safetensors headers.
        writer = checkpoint.HuggingFaceStorageWriter(str(folder / stem), files, save_distributed=True)
        try:
            checkpoint.save({name: t.detach() for name, t in named.items()}, storage_writer=writer)
        except checkpoint.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise OSError(str(cause)) from None
    own = sorted(folder.glob(f"*/shard-{distributed.get_rank() + 1:05d}-*.safetensors"))
    return {file.relative_to(folder).as_posix(): sha256(file) for file in own}


def read_own(folder: Path, tensors: Tensors) -> None:
    """Read this learner's rows from a checkpoint of any version, however many learners wrote it."""
    own = {
        stem: {name: _OwnShard(t) if isinstance(t, DTensor) else t for name, t in named.items()}
        for stem, named in tensors.items()
    }
    checkpoints.read_into(folder, own)


@dataclasses.dataclass(frozen=True)
class _OwnShard:
    """Stands for a tensor that FSDP has cut into equal runs of rows, of which the last may be short."""

    tensor: DTensor

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def rows(self) -> range:
        each, rank = -(-self.shape[0] // distributed.get_world_size()), distributed.get_rank()
        return range(self.shape[0])[rank * each : (rank + 1) * each]

    def copy_(self, source: Tensor) -> None:
        local = self.tensor.to_local()
        local.copy_(source.view(local.shape))
