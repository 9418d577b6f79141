"""Keeps the samplers' workers and their weights. All of it can be sent again, so a lost one is simply replaced."""

import logging
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from offbeat.config import ModelSettings, SamplerSettings
from offbeat.config.schema import Cluster
from offbeat.distributed.broadcast import BroadcastError, BucketLayout
from offbeat.distributed.engine_worker import EngineWorker
from offbeat.distributed.learners import RemoteLearner, lost_to
from offbeat.distributed.workers import Route, WorkerGroup, last_line
from offbeat.errors import LearnerLost, RunError

log = logging.getLogger("offbeat")

REPLACEMENTS = 3  # of one sampler, or of one broadcast, with nothing finished in between
_CLOSING_SECONDS = 10
_STRAGGLING_SECONDS = 300  # after a broadcast has ended for one member


Roles = Mapping[str, tuple[ModelSettings, SamplerSettings]]  # "policy", and any frozen models


class EnginePool:
    """Each of a pool's workers holds an engine for every role."""

    def __init__(self, group: WorkerGroup, cluster: Cluster, roles: Roles, learner: RemoteLearner) -> None:
        self.group, self.cluster, self.roles, self.learner, self.tuned = group, cluster, roles, learner, False
        self.workers = [self._start(index) for index in range(self.cluster.samplers)]
        self._layouts: Sequence[BucketLayout] = ()
        self._routes: dict[str, tuple[list[Any], Route]] = {}  # by lane, with the samplers on each

    def _start(self, index: int) -> Any:
        span = self.cluster.tensor_parallel
        if self.cluster.colocate:
            owners = self.learner.workers[index * span : (index + 1) * span]
            return self.group.start_beside(EngineWorker, "sampler", owners)
        # Each has room of its own, so that it can go to another machine if this one is lost.
        return self.group.start(EngineWorker, "sampler", slots=span)[0]

    def load(self, workers: Sequence[Any]) -> list[ray.ObjectRef]:
        self.group.check_installed(workers)
        replies = []
        for role, (model, settings) in self.roles.items():
            self.group.send_model(workers, str(model.model))
            replies += [worker.call.remote("load", role, model, settings, self.cluster) for worker in workers]
        return replies

    def replace(self, index: int) -> None:
        """Start a sampler in a lost one's place. It still needs `send_weights`."""
        self.learner.wait_until_idle()  # if its machine held a learner too, everything starts again
        self.group.end(self.workers[index])
        log.warning(
            "Sampler %d was lost. A new one does its share again, with the same weights and seeds.", index
        )
        try:
            self.workers[index] = self._start(index)
            self.group.results(self.load([self.workers[index]]))
        except ray.exceptions.RayActorError as error:
            raise RunError(f"The new sampler was lost too: {last_line(error)}") from error

    def load_weights(self, layouts: Sequence[BucketLayout]) -> None:
        self._layouts = layouts
        self.send_weights(range(len(self.workers)))

    def send_weights(self, indices: Sequence[int]) -> None:
        """Give some samplers the weights of the last sync, which the first learner keeps."""
        # NCCL refuses two members on one GPU, so a sampler beside the sender has a lane through main memory.
        beside = [index for index in indices if index == 0 and self.cluster.colocate]
        apart = [index for index in indices if index not in beside]
        for lane, members, device in (("apart", apart, self.learner.model.device), ("beside", beside, "cpu")):
            if members and self._layouts:
                self._send_surely(lane, members, device)

    def _send_surely(self, lane: str, indices: Sequence[int], device: str) -> None:
        for _ in range(REPLACEMENTS + 1):
            # A broadcast starts only among idle workers, since it would wait minutes for a dead or busy one.
            self.learner.wait_until_idle()
            answers = [self.workers[index].call.remote("version") for index in indices]
            for index, answer in zip(indices, answers, strict=True):
                if self._failure_of(answer):
                    self.replace(index)
            failure = self._broadcast(lane, [self.workers[index] for index in indices], device)
            if failure is None:
                return
            log.warning("Sending the weights broke off: %s", last_line(failure))
        raise RunError(
            "The weights could not be sent to the samplers. Check that the machines can reach each other on any "
            "port, and set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME if they have several networks."
        )

    def _broadcast(self, lane: str, samplers: list[Any], device: str) -> Exception | None:
        """Send the weights once, and return what broke that off, if anything did."""
        members, route = self._routes.pop(lane, ([], None))
        if route is None or members != samplers:
            route = Route(self.learner.place, lane, uuid.uuid4().hex, len(samplers) + 1, device)
        sending = self.learner.workers[0].call.remote("send_weights", route)
        receiving = [
            sampler.call.remote("receive_weights", route, rank, self._layouts)
            for rank, sampler in enumerate(samplers, 1)
        ]
        replies = [sending, *receiving]
        ray.wait(replies)
        if ray.wait(replies, num_returns=len(replies), timeout=_STRAGGLING_SECONDS)[1]:
            raise LearnerLost("A worker is stuck in sending the weights.")  # NCCL connects with no time limit
        failures = [self._failure_of(reply) for reply in replies]
        if isinstance(failures[0], ray.exceptions.RayActorError):
            raise lost_to(failures[0], self.learner.max_tokens) from failures[0]
        failure = next(filter(None, failures), None)
        if failure is None:
            self._routes[lane] = samplers, route
        return failure

    def _failure_of(self, reply: ray.ObjectRef) -> Exception | None:
        try:
            self.group.result(reply)
        except (BroadcastError, ray.exceptions.RayActorError) as error:
            return error
        return None

    def close(self) -> None:
        """Give vLLM a moment to end the processes that it has on other GPUs."""
        if self.cluster.tensor_parallel > 1:
            closing = [worker.call.remote("close") for worker in self.workers]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
