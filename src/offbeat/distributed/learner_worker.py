"""A learner worker is the remote process around a `LocalLearner`, which is sharded if there are several."""

import dataclasses
import json
import os
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ray
import torch
from safetensors import SafetensorError
from torch import Tensor

from offbeat.config import LearnerSettings, ModelSettings
from offbeat.distributed.broadcast import BucketLayout, to_buckets
from offbeat.distributed.fsdp import ShardedLearner, copy_into
from offbeat.distributed.rendezvous import Place, host_store, join_learners
from offbeat.distributed.transfer import Packed, pack, read_piece, unpack
from offbeat.distributed.workers import Route, Worker, load_on_worker
from offbeat.learner import LocalLearner, LossOutput
from offbeat.models import gathered, load_model, load_tokenizer
from offbeat.samples import TrainSample

T = TypeVar("T")


class LearnerWorker(Worker):
    rank = 0

    def load_model(self, settings: ModelSettings, colocated: bool) -> None:
        """Read the model into main memory. However long that takes, no other learner is waiting for it."""
        self.settings, self.colocated = settings, colocated
        with self.opened(settings) as local:
            self.model = load_on_worker(local)

    def open_store(self, file: str | None) -> Place:
        self.store, place = host_store(file)
        return place

    def start_learner(
        self, place: Place, rank: int, count: int, settings: LearnerSettings
    ) -> tuple[dict[str, Any], int]:
        """Join the other learners, and return the hardware and the tokens in a micro-batch."""
        self.rank = rank
        if count > 1:
            join_learners(self.store_at(place), rank, count, self.settings.device)
        self.learner = (ShardedLearner if count > 1 else LocalLearner)(self.model, settings)
        self.tensors = self.learner.tensors()
        path = "tuned" if self.learn("tune") else "plain"
        return self.model.hardware() | {"path": path}, self.learner.max_tokens

    def add_frozen(self, role: str, settings: ModelSettings) -> None:
        with self.opened(settings) as local:
            self.learn("add_frozen", role, load_on_worker(local, trainable=False))

    def learn(self, method: str, *arguments: Any) -> Any:
        """Call one of the learner's own methods."""
        result = getattr(self.learner, method)(*arguments)
        self._make_room()
        return result

    def forward_backward(self, samples: Sequence[TrainSample], loss: bytes | None) -> LossOutput:
        """Without a pickled loss, the last one serves again."""
        if loss:
            self.loss = ray.cloudpickle.loads(loss)
        return self.learn("forward_backward", samples, self.loss)

    def _make_room(self) -> None:
        """Give torch's spare GPU memory back, if a sampler's process shares the GPU."""
        if self.colocated and self.settings.device == "cuda":
            torch.cuda.empty_cache()

    def cast(self) -> None:
        self.learner.policy.cast()

    def keep_weights(self, reference: bool, merged: bool) -> list[BucketLayout]:
        """Gather the weights. The first learner keeps them, since a new sampler may need them after later steps."""
        self.buckets: list[tuple[BucketLayout, Tensor]] = []  # the last version goes first
        if self.rank == 0:
            self.buckets = list(to_buckets(self.learner.weights(reference, merged)))
        else:
            deque(self.learner.weights(reference, merged), maxlen=0)
        self._make_room()
        return [layout for layout, _ in self.buckets]

    def send_weights(self, route: Route) -> None:
        with self.channel(route, rank=0) as channel:
            channel.send(bucket for _, bucket in self.buckets)
        self._make_room()

    def shapes(self) -> dict[str, dict[str, tuple[torch.Size, torch.dtype]]]:
        return {
            file: {name: (t.shape, t.dtype) for name, t in named.items()}
            for file, named in self.tensors.items()
        }

    @torch.no_grad()
    def read(self, file: str, name: str) -> Packed | None:
        whole = gathered(self.tensors[file][name])
        return pack(whole) if self.rank == 0 else None

    def write(self, file: str, name: str, packed: Packed) -> None:
        copy_into(self.tensors[file][name], unpack(packed))

    def sees(self, file: Path) -> bool:
        return os.access(file, os.F_OK) and os.access(file.parent, os.W_OK)

    def save(self, folder: Path) -> None:
        self._writing = _or_disk_error(lambda: self.learner.save(folder))

    def saved(self) -> dict[str, str] | OSError | None:
        """Give the SHA-256 of each file of the last `save`, or None while they are being written."""
        if isinstance(writing := self._writing, OSError):
            return writing
        return _or_disk_error(writing.result) if writing.future.done() else None

    @torch.no_grad()
    def save_model(self, folder: Path | None) -> dict[str, int] | OSError:
        """Save through a copy in the first learner's main memory, and return the size of each file.

        With no folder, the files wait in a temporary one for `give_piece`.
        """
        weights = ((name, gathered(weight)) for name, weight in self.tensors["weights"].items())
        if self.rank:
            deque(weights, maxlen=0)
            return {}
        if folder is None:
            self._outbox = tempfile.TemporaryDirectory(prefix="offbeat-")
            folder = Path(self._outbox.name)
        # bf16 halves the base under adapters, and leaves every trained weight in fp32.
        with self.opened(dataclasses.replace(self.settings, device="cpu", dtype="bfloat16")) as local:
            model = load_model(local, load_tokenizer(local))
            for name, weight in weights:
                model.module.get_parameter(name).data = weight.detach().cpu()
            if error := _or_disk_error(lambda: model.save(folder, {})):
                return error
        _rename_base(folder, str(local.model), str(self.settings.model))
        return {
            str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()
        }

    def give_piece(self, file: str, start: int) -> bytes:
        return read_piece(Path(self._outbox.name, file), start)

    def empty_outbox(self) -> None:
        self._outbox.cleanup()


def _or_disk_error(write: Callable[[], T]) -> T | OSError:
    """Return a full disk's error, since one that is raised would count as the loss of the learners."""
    try:
        return write()
    except (OSError, SafetensorError) as error:
        return OSError(str(error))


def _rename_base(folder: Path, temporary: str, name: str) -> None:
    """Make an adapter name its base as the run does, and not by the folder that the base was sent to."""
    for file in (folder / "adapter_config.json", folder / "README.md"):
        if temporary != name and file.is_file():
            written = json.dumps(name)[1:-1] if file.suffix == ".json" else name
            file.write_text(file.read_text().replace(os.path.realpath(temporary), written))
