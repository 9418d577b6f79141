"""Checkpoints: safetensors and JSON, written whole or not at all, and checked before they are trusted."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from offbeat.errors import InputError
from offbeat.runs.files import link_or_copy, remove, replacing, sha256
from offbeat.runs.run import FORMAT_VERSION
from offbeat.runs.tensor_files import Stored, write_tensors

log = logging.getLogger("offbeat")


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self._queue_digests: dict[str, str] = {}  # a waiting batch goes into many checkpoints

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def save(
        self, step: int, tensors: Mapping[str, Mapping[str, Stored]], queue: Sequence[Path], keep: int
    ) -> None:
        """`tensors` maps a file's stem to its contents. Raises OSError, leaving older checkpoints as they were."""
        with replacing(self.path(step)) as partial:
            partial.mkdir()
            files = {f"{stem}.safetensors": named for stem, named in tensors.items()}
            digests = {name: write_tensors(partial / name, named) for name, named in files.items()}
            for file in queue:
                link_or_copy(file, partial / "queue" / file.name)
            known = self._queue_digests
            self._queue_digests = {
                f"queue/{f.name}": known.get(f"queue/{f.name}") or sha256(f) for f in queue
            }
            manifest = {
                "format_version": FORMAT_VERSION,
                "step": step,
                "sha256": digests | self._queue_digests,
            }
            (partial / "checkpoint.json").write_text(json.dumps(manifest, indent=2) + "\n")
        for old in self.steps()[:-keep]:
            remove(self.path(old))

    def newest_good(self) -> int | None:
        for step in reversed(self.steps()):
            if (damage := self._damage(step)) is None:
                return step
            log.warning(
                "The checkpoint %s is damaged (%s); falling back to an earlier state.",
                self.path(step),
                damage,
            )
        return None

    def _damage(self, step: int) -> str | None:
        name = "checkpoint.json"
        try:
            manifest = json.loads((self.path(step) / name).read_bytes())
            if manifest["step"] != step or "weights.safetensors" not in manifest["sha256"]:
                return f"{name} describes another"
            for name, digest in manifest["sha256"].items():
                if sha256(self.path(step) / name) != digest:
                    return f"{name} has changed"
        except (OSError, ValueError, KeyError, TypeError):
            return f"{name} cannot be read"
        return None

    def set_aside_after(self, good: int | None) -> None:
        """Damaged checkpoints make way for the ones that the run will write again, but are not deleted."""
        for later in self.steps():
            if good is None or later > good:
                aside = self.folder / f"damaged-{later:06d}"
                remove(aside)
                self.path(later).rename(aside)

    @torch.no_grad()
    def load(self, step: int, tensors: Mapping[str, Mapping[str, Stored]]) -> None:
        """Copy a checkpoint into live tensors, one at a time."""
        for stem, named in tensors.items():
            path = self.path(step) / f"{stem}.safetensors"
            with safe_open(path, framework="pt") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
                if shapes != {name: list(tensor.shape) for name, tensor in named.items()}:
                    raise InputError(
                        f"{path} does not fit the model. Point model= at the one the run began with."
                    )
                for name, tensor in named.items():
                    tensor.copy_(file.get_tensor(name))
