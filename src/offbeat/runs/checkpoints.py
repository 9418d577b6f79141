"""Checkpoints are safetensors and JSON files that are written whole or not at all, and checked before use."""

import fnmatch
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file  # the torch writer refuses tensors that share memory

from offbeat.errors import InputError
from offbeat.runs.files import link_or_copy, remove, replacing, sha256

log = logging.getLogger("offbeat")

SHARD_BYTES = 2 * 2**30  # the library holds all of a file's tensors in main memory while it writes them
SHARDED_VERSION = 2  # the format_version of a checkpoint with shards, and the newest that can be read


class Stored(Protocol):
    """A checkpoint can hold a float32 tensor, or a stand-in like this for one on other machines."""

    @property
    def shape(self) -> torch.Size: ...

    def cpu(self) -> torch.Tensor: ...

    def copy_(self, source: torch.Tensor, /) -> Any: ...


def write_tensors(path: Path, tensors: Mapping[str, Stored]) -> str:
    """Writes the tensors to one safetensors file in float32, and returns the file's SHA-256."""
    try:
        save_file({name: t.cpu().detach().float().contiguous().numpy() for name, t in tensors.items()}, path)
    except SafetensorError as error:  # this is how the library reports a full disk
        raise OSError(str(error)) from error
    return sha256(path)


def _shards(stem: str, tensors: Mapping[str, Stored]) -> dict[str, dict[str, Stored]]:
    """Splits tensors among named files of at most SHARD_BYTES. A larger tensor gets a file to itself."""
    shards: list[dict[str, Stored]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        size = 4 * math.prod(tensor.shape)
        if shards[-1] and used + size > SHARD_BYTES:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += size
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}


def _files_of(stem: str, manifest: dict[str, Any]) -> list[str]:
    return fnmatch.filter(manifest["sha256"], f"{stem}-*-of-*.safetensors") or [f"{stem}.safetensors"]


class Checkpoints:
    """This class saves, checks and loads the checkpoints of one run folder."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self._last_digests: dict[str, str] = {}  # a waiting batch goes into many checkpoints

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def save(
        self, step: int, tensors: Mapping[str, Mapping[str, Stored]], queue: Sequence[Path], keep: int
    ) -> None:
        """Saves `tensors`, grouped by file stem, and the queue. An OSError leaves older checkpoints as they were."""
        with replacing(self.path(step)) as partial:
            partial.mkdir()
            files = {name: shard for stem in tensors for name, shard in _shards(stem, tensors[stem]).items()}
            digests = {name: write_tensors(partial / name, named) for name, named in files.items()}
            for file in queue:
                link_or_copy(file, partial / "queue" / file.name)
                name = f"queue/{file.name}"
                digests[name] = self._last_digests.get(name) or sha256(file)
            self._last_digests = digests
            version = SHARDED_VERSION if len(files) > len(tensors) else 1
            manifest = {"format_version": version, "step": step, "sha256": digests}
            (partial / "checkpoint.json").write_text(json.dumps(manifest, indent=2) + "\n")
        for old in self.steps()[:-keep]:
            remove(self.path(old))

    def newest_good(self) -> int | None:
        for step in reversed(self.steps()):
            if (damage := self._find_damage(step)) is None:
                return step
            message = "The checkpoint %s is damaged (%s); falling back to an earlier state."
            log.warning(message, self.path(step), damage)
        return None

    def _manifest(self, step: int) -> dict[str, Any]:
        manifest = json.loads((self.path(step) / "checkpoint.json").read_bytes())
        if (version := manifest["format_version"]) > SHARDED_VERSION:
            raise InputError(f"{self.path(step)} has format_version {version}, which needs a newer offbeat.")
        return manifest

    def _find_damage(self, step: int) -> str | None:
        name = "checkpoint.json"
        try:
            manifest = self._manifest(step)
            if manifest["step"] != step or _files_of("weights", manifest)[0] not in manifest["sha256"]:
                return f"{name} describes another"
            for name, digest in manifest["sha256"].items():
                if sha256(self.path(step) / name) != digest:
                    return f"{name} has changed"
        except InputError:  # a newer format is not damage
            raise
        except (OSError, ValueError, KeyError, TypeError):
            return f"{name} cannot be read"
        return None

    def set_aside_after(self, good: int | None) -> None:
        """Renames the damaged checkpoints after `good`, so that the run can write those steps again."""
        for later in self.steps():
            if good is None or later > good:
                aside = self.folder / f"damaged-{later:06d}"
                remove(aside)
                self.path(later).rename(aside)

    @torch.no_grad()
    def load(self, step: int, tensors: Mapping[str, Mapping[str, Stored]]) -> None:
        """Copies a checkpoint into live tensors, one at a time."""
        for stem, named in tensors.items():
            paths = [self.path(step) / name for name in _files_of(stem, self._manifest(step))]
            shapes: dict[str, list[int]] = {}
            for path in paths:
                with safe_open(path, framework="pt") as file:
                    shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
            if shapes != {name: list(tensor.shape) for name, tensor in named.items()}:
                raise InputError(
                    f"{paths[0]} does not fit the model. Point model= at the one the run began with."
                )
            for path in paths:
                with safe_open(path, framework="pt") as file:
                    for name in file.offset_keys():
                        named[name].copy_(file.get_tensor(name))
