"""A learner worker is the remote process around a `Learner`, which is sharded if there are several."""

import dataclasses
import os
from collections import deque
from typing import Any

import ray
import torch
from torch import distributed

from offbeat.config import Config
from offbeat.distributed.fsdp import ShardedLearner, copy_into
from offbeat.distributed.transfer import ModelFiles, Packed, pack, put_tensors, unpack
from offbeat.distributed.workers import Worker
from offbeat.learner import Learner
from offbeat.models import gathered, load_model, load_tokenizer


class LearnerWorker(Worker):
    rank = 0
    store: Any = None

    def open_meeting(self) -> tuple[str, int]:
        """Open the store where the learners find each other."""
        address = ray.util.get_node_ip_address()
        self.store = distributed.TCPStore(address, 0, is_master=True, wait_for_workers=False)
        return address, self.store.port

    def meet(self, place: str | tuple[str, int], rank: int, count: int, device: str) -> None:
        """Join the process group. On one machine `place` is a file, so that no port is opened to others."""
        if isinstance(place, str):
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _loopback()
            self.store = distributed.FileStore(place, count)
        elif self.store is None:
            self.store = distributed.TCPStore(*place)
        self.rank = rank
        backend = "nccl" if device == "cuda" else "gloo"
        distributed.init_process_group(backend, store=self.store, rank=rank, world_size=count)

    def load_model(self, config: Config, files: ModelFiles, method: bytes) -> tuple[dict[str, Any], int]:
        """Load the model, and return the hardware and the tokens in a micro-batch."""
        with files.opened() as name:
            config = dataclasses.replace(config, model=name)
            model = load_model(config, load_tokenizer(config))
        kind = ShardedLearner if distributed.is_initialized() else Learner
        self.learner = kind(model, ray.cloudpickle.loads(method), config)
        self.tensors = self.learner.tensors()
        return model.hardware() | {
            "path": "tuned" if self.learner.tune() else "plain"
        }, self.learner.max_tokens

    def learn(self, method: str, *arguments: Any) -> Any:
        return getattr(self.learner, method)(*arguments)

    def cast(self) -> None:
        self.learner.policy.cast()

    def send_weights(self, reference: bool) -> list[ray.ObjectRef]:
        """Put the weights into the object store. All learners take part in gathering, and the first one sends."""
        if self.rank == 0:
            return put_tensors(self.learner.weights(reference))
        deque(self.learner.weights(reference), maxlen=0)
        return []

    def shapes(self) -> dict[str, dict[str, torch.Size]]:
        return {file: {name: t.shape for name, t in named.items()} for file, named in self.tensors.items()}

    @torch.no_grad()
    def read(self, file: str, name: str) -> Packed | None:
        whole = gathered(self.tensors[file][name])
        return pack(whole) if self.rank == 0 else None

    def write(self, file: str, name: str, packed: Packed) -> None:
        copy_into(self.tensors[file][name], unpack(packed))


def _loopback() -> str:
    return "lo0" if os.uname().sysname == "Darwin" else "lo"
