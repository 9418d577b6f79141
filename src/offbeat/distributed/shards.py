"""Lets each learner write and read its own rows of a checkpoint, in a folder that all of them see."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from offbeat.runs import checkpoints
from offbeat.runs.writing import Writing

Tensors = Mapping[str, Mapping[str, Tensor]]  # by the stem of their files, and by name


def write_own(folder: Path, tensors: Tensors) -> Writing:
    """Start to write this learner's rows, in the layout of torch.distributed.checkpoint's safetensors files."""
    rank, files, metadata = distributed.get_rank(), {}, {}
    for stem, named in tensors.items():
        (folder / stem).mkdir(parents=True, exist_ok=True)
        groups = checkpoints.grouped(named, checkpoints.SHARD_BYTES * distributed.get_world_size())
        for number, group in enumerate(groups, 1):
            own, places = {}, {}
            for name, tensor in group.items():
                rows = _OwnShard(tensor).rows if isinstance(tensor, DTensor) else range(0)
                if rows or rank == 0:  # the first learner writes what is not sharded
                    own[name] = tensor.to_local() if isinstance(tensor, DTensor) else tensor
                    places[name] = {"saved_offsets": [rows.start, *[0] * tensor.ndim][: tensor.ndim]}
            if own:
                file = f"{stem}/shard-{rank + 1:05d}-model-{number:05d}-of-{len(groups):05d}.safetensors"
                files[file] = own
                metadata[file] = {
                    "DCP_SHARDING_INFO": json.dumps(places),
                    "DCP_VERSION": "1.0",
                    "format": "pt",
                }
    return Writing(folder, files, metadata)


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
