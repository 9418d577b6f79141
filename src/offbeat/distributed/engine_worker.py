"""An engine worker is the remote process around the policy's engine, and those of any frozen models."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence

import torch

from offbeat.config import ModelSettings, SamplerSettings
from offbeat.config.schema import Cluster
from offbeat.distributed.broadcast import BucketLayout
from offbeat.distributed.workers import Route, Worker, load_on_worker
from offbeat.inference import Sampler, generate, load_sampler
from offbeat.inference.engine import PagedEngine
from offbeat.inference.vllm import VllmEngine
from offbeat.samples import Request, Sample

_SLICE_SECONDS = 0.025  # of sampling, between two looks at what the driver has sent

# These are the samples of finished requests, and the tokens so far of watched ones.
Progress = tuple[dict[int, list[Sample]], dict[int, list[int]]]


class EngineWorker(Worker):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.engines: dict[str, Sampler] = {}
        self._unfinished: dict[str, set[int]] = defaultdict(set)

    def load(self, role: str, model: ModelSettings, settings: SamplerSettings, cluster: Cluster) -> bool:
        """Load a model, and return False if it is the policy and its engine takes the plain path."""
        with self.opened(model) as local:
            if settings.engine == "vllm":
                share = None if cluster.colocate else 0.5 if settings.memory.other_models else 0.85
                self.engines[role] = VllmEngine(
                    local, settings, share, tensor_parallel=cluster.tensor_parallel
                )
            else:
                self.engines[role] = load_sampler(load_on_worker(local, trainable=False), settings)
        if cluster.colocate:
            self.sleep(role)
        return role != "policy" or self.engines[role].tuned

    def receive_weights(self, route: Route, rank: int, layouts: Sequence[BucketLayout]) -> None:
        with self.channel(route, rank) as channel:
            self.engines["policy"].load_weights(channel.receive(layouts))

    def generate(self, role: str, requests: dict[int, Request]) -> Progress:
        """Run requests to their end with nothing beside them, so that the result depends on them alone."""
        groups = generate(self.engines[role], list(requests.values()))
        self.forget_cache(role)  # a replacement would lack the cached prefixes, and so round otherwise
        return dict(zip(requests, groups, strict=True)), {}

    def advance(self, role: str, added: dict[int, Request], watched: set[int], steps: int | None) -> Progress:
        """Add requests to those under way, and sample for this many steps, or else for a moment."""
        engine, unfinished = self.engines[role], self._unfinished[role]
        finished: dict[int, list[Sample]] = {}
        for key, request in added.items():
            engine.add(key, request)
        unfinished.update(added)
        deadline, left = (math.inf, steps) if steps else (time.monotonic() + _SLICE_SECONDS, math.inf)
        while len(finished) < len(unfinished) and time.monotonic() < deadline and left:
            finished |= engine.step()
            left -= 1
        unfinished.difference_update(finished)
        return finished, {key: engine.drawn(key) for key in watched & unfinished}

    def interrupt(self, role: str) -> Progress:
        return {key: [] for key in self._unfinished.pop(role, ())} | self.engines[role].interrupt(), {}

    def abort(self, role: str, key: int) -> None:
        if key in self._unfinished[role]:  # it may have finished meanwhile
            self._unfinished[role].remove(key)
            self.engines[role].abort(key)

    def forget_cache(self, role: str) -> None:
        """Empty the cache. Our engine keeps its packed weights, since no learner wants the memory."""
        engine = self.engines[role]
        if isinstance(engine, PagedEngine):
            engine.scheduler.forget_cache()
        else:
            engine.sleep()

    def sleep(self, role: str) -> None:
        """Give back all the memory that the learner on this device could use."""
        self.engines[role].sleep()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def close(self) -> None:
        for engine in self.engines.values():
            engine.close()
