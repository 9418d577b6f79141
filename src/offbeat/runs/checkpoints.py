"""Checkpoints are safetensors and JSON files that are written whole or not at all, and checked before use."""

import contextlib
import fnmatch
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from safetensors import safe_open

from offbeat.errors import InputError
from offbeat.formats import upgrades
from offbeat.runs.files import link_or_copy, remove, replacing, sha256
from offbeat.runs.writing import Saving, Stored, Writing, in_background

log = logging.getLogger("offbeat")

SHARD_BYTES = 2 * 2**30
VERSION = 6


class Target(Protocol):
    """A checkpoint is read into a tensor, or a stand-in like this. One with `rows` is given only that range."""

    @property
    def shape(self) -> torch.Size: ...

    def copy_(self, source: torch.Tensor, /) -> Any: ...


T = TypeVar("T", bound=Target | Stored)
Tensors = Mapping[
    str, Mapping[str, Any]
]  # each a `Target` and `Stored`, by the stem of their files and by name


def grouped(tensors: Mapping[str, T], limit: int) -> list[dict[str, T]]:
    """Splits tensors into groups of at most `limit` bytes. A larger tensor gets a group to itself."""
    groups: list[dict[str, T]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        size = 4 * math.prod(tensor.shape)
        if groups[-1] and used + size > limit:
            groups.append({})
            used = 0
        groups[-1][name] = tensor
        used += size
    return groups


def write_whole(folder: Path, tensors: Tensors) -> Writing:
    """Starts to write whole tensors, in files of at most SHARD_BYTES."""
    files = {}
    for stem, named in tensors.items():
        shards = grouped(named, SHARD_BYTES)
        for number, shard in enumerate(shards, 1):
            name = f"{stem}-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else stem
            files[f"{name}.safetensors"] = shard
    return Writing(folder, files)


def _manifest(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / "checkpoint.json").read_bytes())
    if (version := manifest["format_version"]) > VERSION:
        raise InputError(f"{folder} has format_version {version}, which needs a newer offbeat.")
    return manifest


def _files_of(stem: str, manifest: dict[str, Any]) -> list[str]:
    return fnmatch.filter(manifest["sha256"], f"{stem}[-/]*-of-*.safetensors") or [f"{stem}.safetensors"]


class _Part(NamedTuple):
    """A part is a run of a tensor's rows in one file. From a single learner, it is the whole tensor."""

    start: int
    shape: list[int]
    path: Path


def _parts_of(folder: Path, stem: str) -> dict[str, list[_Part]]:
    parts: dict[str, list[_Part]] = {}
    for path in (folder / name for name in _files_of(stem, _manifest(folder))):
        with safe_open(path, framework="pt") as file:
            # torch.distributed.checkpoint notes in the header where each part belongs.
            places = json.loads((file.metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
            for name in file.offset_keys():
                start, *_ = places.get(name, {}).get("saved_offsets") or [0]
                parts.setdefault(name, []).append(_Part(start, file.get_slice(name).get_shape(), path))
    return {name: sorted(found) for name, found in parts.items()}


def _whole_shape(parts: list[_Part]) -> list[int]:
    first = parts[0].shape
    return first and [sum(part.shape[0] for part in parts), *first[1:]]


def stored_shapes(folder: Path, stem: str) -> dict[str, list[int]]:
    return {name: _whole_shape(parts) for name, parts in _parts_of(folder, stem).items()}


def _read(name: str, parts: list[_Part], rows: range | None) -> torch.Tensor:
    """Reads some rows of a tensor, or all of it. No file stays open, since its pages would count as memory."""
    if rows is None and len(parts) == 1:
        with safe_open(parts[0].path, framework="pt") as file:
            return file.get_tensor(name)
    rows = range(_whole_shape(parts)[0]) if rows is None else rows
    pieces = [torch.empty(0, *parts[0].shape[1:])]
    for part in parts:
        first, end = max(rows.start - part.start, 0), min(rows.stop - part.start, part.shape[0])
        if first < end:
            with safe_open(part.path, framework="pt") as file:
                pieces.append(file.get_slice(name)[first:end])
    return torch.cat(pieces)


def _ever_trained(folder: Path, names: set[str]) -> set[str]:
    """Picks the tensors whose weight has had a gradient, which AdamW's second moment remembers."""
    moments = _parts_of(folder, "optimiser") if names else {}
    keys = {name: f"{name.partition('/')[0]}/exp_avg_sq" for name in names}
    untouched = {key for key in moments.keys() & keys.values() if not _read(key, moments[key], None).any()}
    return {name for name, key in keys.items() if key not in untouched}


@torch.no_grad()
def read_into(folder: Path, tensors: Mapping[str, Mapping[str, Target]]) -> None:
    """Copies a checkpoint of any version into live tensors, one at a time.

    The first release also stored a vision tower's weights. They are passed over if they never had a gradient.
    """
    for stem, named in tensors.items():
        parts, shapes = _parts_of(folder, stem), stored_shapes(folder, stem)
        targets = {upgrades.tensor_name(name, parts): tensor for name, tensor in named.items()}
        unused = parts.keys() - targets.keys()
        unlike = {name for name, tensor in targets.items() if shapes.get(name) != list(tensor.shape)}
        if misfits := unlike or _ever_trained(folder, unused):
            raise InputError(
                f"{folder / _files_of(stem, _manifest(folder))[0]} does not fit the model: they differ in "
                f"{min(misfits)}. Point model= at the one the run began with."
            )
        if unused and stem == "weights":
            message = (
                "%s holds %d weights, such as %s, that never had a gradient. They now stay as published."
            )
            log.warning(message, folder, len(unused), min(unused))
        for name, tensor in targets.items():
            tensor.copy_(_read(name, parts[name], getattr(tensor, "rows", None)))


def find_damage(folder: Path) -> str | None:
    """Says what is wrong with a checkpoint, or returns None if its files are as they were written."""
    name = "checkpoint.json"
    try:
        manifest = _manifest(folder)
        step = int(folder.name.partition("-")[2])
        if manifest["step"] != step or _files_of("weights", manifest)[0] not in manifest["sha256"]:
            return f"{name} describes another"
        for name, digest in manifest["sha256"].items():
            if sha256(folder / name) != digest:
                return f"{name} has changed"
    except InputError:  # a newer format is not damage
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return f"{name} cannot be read"
    return None


def _write_manifest(folder: Path, step: int, digests: dict[str, str]) -> None:
    manifest = {"format_version": VERSION, "step": step, "sha256": digests}
    (folder / "checkpoint.json").write_text(json.dumps(manifest, indent=2) + "\n")


class Unfinished(NamedTuple):
    """This is a checkpoint that is being written."""

    step: int
    tensors: Saving
    whole: Future[None]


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
        self,
        step: int,
        write: Callable[[Path], Saving],
        queue: Sequence[Path],
        keep: int,
        state: Mapping[str, Any] | None = None,
    ) -> Unfinished:
        """Starts to save the tensors, through `write`, the queue and a method's state, all as they are now.

        One checkpoint must end before the next starts. An OSError, now or later, harms no older one.
        """
        with contextlib.ExitStack() as draft:
            (partial := draft.enter_context(replacing(self.path(step)))).mkdir()
            (partial / "state.json").write_text(json.dumps(state or {}))
            names = [f"queue/{file.name}" for file in queue]
            for file, name in zip(
                queue, names, strict=True
            ):  # the buffer deletes its own as training goes on
                link_or_copy(file, partial / name)
            tensors, publishing = write(partial), draft.pop_all()

        def finish() -> None:
            with publishing:
                digests = tensors.result() | {"state.json": sha256(partial / "state.json")}
                digests |= {name: self._last_digests.get(name) or sha256(partial / name) for name in names}
                self._last_digests = digests
                _write_manifest(partial, step, digests)
            for old in self.steps()[:-keep]:
                remove(self.path(old))

        return Unfinished(step, tensors, in_background(finish))

    def path_of_best(self, step: int) -> Path:
        return self.folder / f"best-{step:06d}"

    def save_best(self, step: int, tensors: Tensors) -> None:
        """Saves the fp32 weights of a run's best step, from which no run resumes."""
        with replacing(self.path_of_best(step)) as partial:
            partial.mkdir()
            _write_manifest(partial, step, write_whole(partial, tensors).result())

    def remove_other_bests(self, step: int) -> None:
        for other in set(self.folder.glob("best-*")) - {self.path_of_best(step)}:
            remove(other)

    def newest_good(self) -> int | None:
        for step in reversed(self.steps()):
            if (damage := find_damage(self.path(step))) is None:
                return step
            message = "The checkpoint %s is damaged (%s); falling back to an earlier state."
            log.warning(message, self.path(step), damage)
        return None

    def set_aside_after(self, good: int | None) -> None:
        """Renames the damaged checkpoints after `good`, so that the run can write those steps again."""
        for later in self.steps():
            if good is None or later > good:
                aside = self.folder / f"damaged-{later:06d}"
                remove(aside)
                self.path(later).rename(aside)

    def load(self, step: int, tensors: Tensors) -> None:
        read_into(self.path(step), tensors)

    def state(self, step: int) -> dict[str, Any]:
        file = upgrades.state_file(
            self.path(step), (manifest := _manifest(self.path(step)))["format_version"]
        )
        return json.loads(file.read_bytes()) if file.name in manifest["sha256"] else {}
