"""The far side of a learner: a `Learner`, sharded if it has company."""

import contextlib
import dataclasses
import os
from collections import deque
from typing import Any

import ray
import torch
from torch import distributed

from offbeat.config import Config
from offbeat.distributed.crew import Host
from offbeat.distributed.parcels import ModelFiles, Packed, pack, put_tensors, unpack
from offbeat.distributed.sharding import ShardedLearner, ShardedPolicy, copy_into
from offbeat.inference.self_check import choose_path
from offbeat.learner import Learner
from offbeat.models import Policy, gathered, load_policy, load_tokenizer
from offbeat.trainer.workers import describe_hardware


class LearnerHost(Host):
    rank = 0
    store: Any = None

    def open_meeting(self) -> tuple[str, int]:
        """Where the learners find each other."""
        address = ray.util.get_node_ip_address()
        self.store = distributed.TCPStore(address, 0, is_master=True, wait_for_workers=False)
        return address, self.store.port

    def meet(self, place: str | tuple[str, int], rank: int, count: int, device: str) -> None:
        """`place` is a file when all are on one machine, so that no port is opened to others."""
        if isinstance(place, str):
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _loopback()
            self.store = distributed.FileStore(place, count)
        elif self.store is None:
            self.store = distributed.TCPStore(*place)
        self.rank = rank
        backend = "nccl" if device == "cuda" else "gloo"
        distributed.init_process_group(backend, store=self.store, rank=rank, world_size=count)

    def load_model(self, config: Config, model: ModelFiles, method: bytes) -> tuple[dict[str, Any], int]:
        """Returns the hardware, and the tokens in a micro-batch."""
        sharded = distributed.is_initialized()
        with model.opened() as name:
            self.config = config = dataclasses.replace(config, model=name)
            policy = load_policy(config, load_tokenizer(config), kind=ShardedPolicy if sharded else Policy)
            choose_path(policy, config, samples=False)
            if config.needs_starting_model:
                policy.remember_start()
        self.learner = (ShardedLearner if sharded else Learner)(policy, ray.cloudpickle.loads(method), config)
        self.tensors = self.learner.tensors()
        return describe_hardware(policy), self.learner.max_tokens

    def learn(self, method: str, *arguments: Any) -> Any:
        return getattr(self.learner, method)(*arguments)

    def send_weights(self, as_started: bool) -> list[ray.ObjectRef]:
        """In the form and type that the samplers keep. All take part in gathering, and the first one sends."""
        policy, merged = self.learner.policy, self.config.rollout.engine == "vllm"
        with torch.no_grad(), policy.as_started() if as_started else contextlib.nullcontext():
            trained = ((name, p) for name, p in policy.model.named_parameters() if p.requires_grad)
            # They are dithered already, so this cast loses nothing.
            whole = (
                policy.merged_weights() if merged else ((n, gathered(p.to(policy.dtype))) for n, p in trained)
            )
            if self.rank == 0:
                return put_tensors(whole)
            deque(whole, maxlen=0)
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
