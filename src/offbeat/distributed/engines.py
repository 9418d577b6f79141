"""Runs engines on the cluster. They hold nothing that cannot be sent again, so a lost one is simply replaced."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import ray

from offbeat.config import Config
from offbeat.distributed.balancing import balance
from offbeat.distributed.transfer import ModelFiles, get_tensors
from offbeat.distributed.workers import POLL_SECONDS, Worker, WorkerGroup, last_line
from offbeat.errors import LearnerLost, RunError
from offbeat.inference import Engine, analyst_config, generate, load_engine
from offbeat.inference.vllm import VllmEngine
from offbeat.models import load_model, load_tokenizer
from offbeat.records import Request, Sample

log = logging.getLogger("offbeat")

_REPLACEMENTS = 3  # for one share of one batch


class EngineWorker(Worker):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.engines: dict[str, Engine] = {}

    def load(self, role: str, config: Config, files: ModelFiles) -> bool:
        """Load a model, and return whether its engine is on the tuned path."""
        with files.opened() as name:
            config = dataclasses.replace(config, model=name)
            if config.rollout.engine == "vllm":
                self.engines[role] = VllmEngine(config, gpu_share=0.5 if analyst_config(config) else 0.85)
            else:
                self.engines[role] = load_engine(
                    load_model(config, load_tokenizer(config), trainable=False), config
                )
        return role == "analyst" or self.engines[role].tuned

    def generate(
        self, role: str, requests: list[Request], buckets: list[ray.ObjectRef]
    ) -> list[list[Sample]]:
        """Sample, after loading the weights in `buckets` if there are any."""
        if buckets:
            self.engines[role].load_weights(get_tensors(buckets))
        groups = generate(self.engines[role], requests)
        self.engines[role].sleep()  # a replacement would lack the cached prefixes, and so round otherwise
        return groups


class EnginePool:
    """Each of a pool's workers holds an engine for the policy, and one for any analyst."""

    def __init__(self, group: WorkerGroup, config: Config) -> None:
        assert config.cluster is not None
        self.group, self.tuned, analyst = group, False, analyst_config(config)
        self.models = {"policy": config} | ({"analyst": analyst} if analyst else {})
        self.workers = [self._start() for _ in range(config.cluster.samplers)]

    def _start(self) -> Any:
        # Each has room of its own, so that it can go to another machine if this one is lost.
        return self.group.start(EngineWorker, 1, "sampler")[0]

    def load(self, workers: Sequence[Any]) -> list[ray.ObjectRef]:
        self.group.check_installed(workers)
        return [
            worker.call.remote("load", role, config, files)
            for role, config in self.models.items()
            for worker, files in zip(workers, self.group.model_for(workers, str(config.model)), strict=True)
        ]

    def replace(self, index: int) -> None:
        self.group.end(self.workers[index])
        self.workers[index] = self._start()
        log.warning(
            "Sampler %d was lost. A new one does its share again, with the same weights and seeds.", index
        )
        try:
            self.group.results(self.load([self.workers[index]]))
        except ray.exceptions.RayActorError as error:
            raise RunError(f"The new sampler was lost too: {last_line(error)}") from error


@dataclasses.dataclass(frozen=True)
class _Share:
    index: int  # of its worker
    worker: Any
    requests: dict[int, Request]
    losses: int


class RemoteEngine:
    """Shares requests out among a pool. Those that come meanwhile go out together once all shares are back."""

    def __init__(self, pool: EnginePool, role: str, on_tokens: Callable[[int], None]) -> None:
        self.pool, self.role, self.on_tokens, self.tuned = pool, role, on_tokens, pool.tuned
        self._waiting: dict[int, Request] = {}
        self._sent: dict[ray.ObjectRef, _Share] = {}
        self.load_weights([])

    def load_weights(self, weights: list[ray.ObjectRef]) -> None:
        """Each worker fetches the weights with its next share, so the learners need not wait for that."""
        self._buckets = weights  # kept until the next sync, for a replacement
        self._up_to_date: set[Any] = set()

    def add(self, key: int, request: Request) -> None:
        self._waiting[key] = request

    def sleep(self) -> None:
        """Each worker puts its own engine to sleep after its share."""

    def step(self) -> dict[int, list[Sample]]:
        if self._waiting and not self._sent:
            waiting, self._waiting = list(self._waiting.items()), {}
            costs = [
                len(request.prompt_ids) + len(request.seeds) * request.max_tokens for _, request in waiting
            ]
            for index, share in enumerate(balance(costs, len(self.pool.workers))):
                if share:
                    self._send(index, dict(waiting[i] for i in share), losses=0)
        done = ray.wait(list(self._sent), timeout=POLL_SECONDS)[0] if self._sent else []
        return self._receive(done[0]) if done else {}

    def _send(self, index: int, requests: dict[int, Request], losses: int) -> None:
        worker = self.pool.workers[index]
        buckets = [] if worker in self._up_to_date else self._buckets
        self._up_to_date.add(worker)
        reply = worker.call.remote("generate", self.role, list(requests.values()), buckets)
        self._sent[reply] = _Share(index, worker, requests, losses)

    def _receive(self, reply: ray.ObjectRef) -> dict[int, list[Sample]]:
        share = self._sent.pop(reply)
        try:
            groups = self.pool.group.result(reply)
        except ray.exceptions.ObjectLostError as error:
            raise LearnerLost("A learner was lost, with the weights that it was sending.") from error
        except ray.exceptions.RayActorError as error:
            if share.losses == _REPLACEMENTS:
                raise RunError(
                    f"A sampler was lost {share.losses + 1} times on one batch: {last_line(error)}"
                ) from None
            if self.pool.workers[share.index] is share.worker:
                self.pool.replace(share.index)
            self._send(share.index, share.requests, share.losses + 1)
            return {}
        self.on_tokens(sum(len(sample.token_ids) for group in groups for sample in group))
        return dict(zip(share.requests, groups, strict=True))
