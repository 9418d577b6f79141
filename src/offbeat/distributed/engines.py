"""Lets a caller use the cluster's sampling workers as one sampler.

Single turns go out in shares, each of which runs alone on an empty cache, so that no result depends on a clock.
Requests with a `cache_key` are streamed: each joins the worker that has its key, and comes back when it ends.
Under `lockstep`, single turns are streamed too, and all workers take the same few decoding steps in each `step`.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from offbeat.distributed.balancing import balance
from offbeat.distributed.broadcast import BucketLayout
from offbeat.distributed.pool import REPLACEMENTS, EnginePool
from offbeat.distributed.workers import last_line
from offbeat.errors import RunError
from offbeat.pictures import portable
from offbeat.samples import Request, Sample

_WAIT_SECONDS = 0.004  # in a step with nothing ready, since the driver has tools to look after too
_SLICES_AHEAD = 2  # so that a worker has its next call while the answer to the last one travels
_LOCKED_STEPS = 4  # in a slice under `lockstep`


@dataclass
class _WorkerState:
    """This is what the driver knows of one worker's engine. Requests are known there by their tickets."""

    worker: Any
    losses: int = 0
    in_share: bool = False
    requests: dict[int, Request] = field(default_factory=dict)  # sent, and unfinished
    replies: deque[ray.ObjectRef] = field(default_factory=deque)


def _cost(request: Request) -> int:
    return len(request.prompt_ids) + len(request.seeds) * request.max_tokens


class RemoteSampler:
    """This is the `Sampler` for one role of a pool's workers."""

    def __init__(self, pool: EnginePool, role: str, on_tokens: Callable[[int], None]) -> None:
        self.pool, self.role, self.on_tokens, self.tuned = pool, role, on_tokens, pool.tuned
        self._lockstep = pool.roles[role][1].lockstep
        self._samplers = [_WorkerState(worker) for worker in pool.workers]
        # A key may be used again as soon as it is aborted, while its old answer is on the way. A ticket is not.
        self._tickets = itertools.count()
        self._keys: dict[int, int] = {}  # by ticket
        self._ticket_of: dict[int, int] = {}  # by key
        self._waiting: dict[int, Request] = {}
        self._drawn: dict[int, list[int]] = {}  # of the requests that someone has asked about
        self._homes: dict[int, int] = {}  # the sampler of each cache key

    def load_weights(self, weights: Sequence[BucketLayout]) -> None:
        """Take the weights that the first learner keeps. The driver holds only their layout."""
        self.pool.load_weights(weights)

    def add(self, key: int, request: Request) -> None:
        ticket = self._ticket_of[key] = next(self._tickets)
        self._keys[ticket], self._waiting[ticket] = key, portable([request])[0]

    def drawn(self, key: int) -> list[int]:
        return self._drawn.setdefault(self._ticket_of[key], [])

    def abort(self, key: int) -> None:
        if (ticket := self._ticket_of.get(key)) is None:
            return
        self._retire(ticket)
        self._waiting.pop(ticket, None)
        for sampler in self._samplers:
            if sampler.requests.pop(ticket, None):
                self._call(sampler, "abort", ticket)

    def interrupt(self) -> dict[int, list[Sample]]:
        for ticket in list(self._waiting):
            self.abort(self._keys[ticket])
        found: dict[int, list[Sample]] = {}
        while busy := [one for one in self._samplers if one.requests]:  # again, if a worker is replaced
            for sampler in busy:
                self._call(sampler, "interrupt")
            found |= self._receive_all(lambda _: 0)
        return self._counted(found)

    def sleep(self) -> None:
        if self.pool.cluster.colocate:  # the learners must not start before the memory is free
            for sampler in self._samplers:
                self._call(sampler, "sleep")
            ray.wait([sampler.replies[-1] for sampler in self._samplers], num_returns=len(self._samplers))
        elif self._homes or self._lockstep:  # a share leaves no cache behind
            for sampler in self._samplers:
                self._call(sampler, "forget_cache")
        if not self._keys:
            self._homes.clear()

    def close(self) -> None:
        """The workers serve every role, so the pool closes their engines."""

    def step(self) -> dict[int, list[Sample]]:
        if self._lockstep:
            return self._counted(self._step_in_lock())
        if self._homes or any(request.cache_key is not None for request in self._waiting.values()):
            self._stream()
        elif self._waiting and not any(sampler.requests for sampler in self._samplers):
            self._share_out()
        finished: dict[int, list[Sample]] = {}
        patience = _WAIT_SECONDS
        while oldest := {one.replies[0]: index for index, one in enumerate(self._samplers) if one.replies}:
            ready = ray.wait(list(oldest), timeout=patience)[0]
            if not ready:
                break
            finished |= self._receive(oldest[ready[0]])
            patience = 0
        return self._counted(finished)

    def _step_in_lock(self) -> dict[int, list[Sample]]:
        """Wait for one slice from every worker, so that no clock decides which request ends first."""
        self._receive_all(lambda sampler: _SLICES_AHEAD if sampler.requests else 0)  # these hold no samples
        for _ in range(_SLICES_AHEAD):
            self._stream()
        return self._receive_all(lambda _: _SLICES_AHEAD - 1)

    def _receive_all(self, left: Callable[[_WorkerState], int]) -> dict[int, list[Sample]]:
        """Wait for each worker's replies in turn, until only so many are `left`."""
        finished: dict[int, list[Sample]] = {}
        for index in range(len(self._samplers)):
            while len(self._samplers[index].replies) > left(self._samplers[index]):
                finished |= self._receive(index)
        return finished

    def _counted(self, finished: dict[int, list[Sample]]) -> dict[int, list[Sample]]:
        self.on_tokens(sum(len(sample.token_ids) for group in finished.values() for sample in group))
        return finished

    def _share_out(self) -> None:
        waiting, self._waiting = list(self._waiting.items()), {}
        shares = balance([_cost(request) for _, request in waiting], len(self._samplers))
        for sampler, share in zip(self._samplers, shares, strict=True):
            if share:
                self._send(sampler, dict(waiting[index] for index in share), in_share=True)

    def _stream(self) -> None:
        """Send each waiting request to the home of its key, where a new key's is the least busy sampler."""
        added: list[dict[int, Request]] = [{} for _ in self._samplers]
        loads = [sum(map(_cost, one.requests.values())) for one in self._samplers] if self._waiting else []
        for ticket, request in self._waiting.items():
            index = loads.index(min(loads))
            if request.cache_key is not None:
                index = self._homes.setdefault(request.cache_key, index)
            added[index][ticket] = request
            loads[index] += _cost(request)
        self._waiting = {}
        for sampler, requests in zip(self._samplers, added, strict=True):
            if requests or (sampler.requests and len(sampler.replies) < _SLICES_AHEAD):
                self._send(sampler, requests, in_share=False)

    def _send(self, sampler: _WorkerState, requests: dict[int, Request], in_share: bool) -> None:
        sampler.in_share = in_share
        sampler.requests |= requests
        if in_share:
            self._call(sampler, "generate", requests)
        else:
            steps = _LOCKED_STEPS if self._lockstep else None
            self._call(sampler, "advance", requests, set(self._drawn), steps)

    def _call(self, sampler: _WorkerState, method: str, *arguments: Any) -> None:
        sampler.replies.append(sampler.worker.call.remote(method, self.role, *arguments))

    def _receive(self, index: int) -> dict[int, list[Sample]]:
        sampler, finished = self._samplers[index], {}
        try:
            groups, drawn = self.pool.group.result(sampler.replies.popleft()) or ({}, {})
        except ray.exceptions.RayActorError as error:
            self._replace(index, error)
            return {}
        for ticket in drawn.keys() & self._drawn.keys():  # a replacement starts again from nothing
            self._drawn[ticket] = max(self._drawn[ticket], drawn[ticket], key=len)
        for ticket, group in groups.items():
            if sampler.requests.pop(ticket, None):
                finished[self._retire(ticket)], sampler.losses = group, 0
        return finished

    def _retire(self, ticket: int) -> int:
        """Forget a request, and return its key."""
        self._drawn.pop(ticket, None)
        del self._ticket_of[self._keys[ticket]]
        return self._keys.pop(ticket)

    def _replace(self, index: int, error: Exception) -> None:
        lost = self._samplers[index]
        if lost.losses == REPLACEMENTS:
            raise RunError(f"A sampler was lost {lost.losses + 1} times on one batch: {last_line(error)}")
        if self.pool.workers[index] is lost.worker:  # unless the other role or a sync has noticed first
            self.pool.replace(index)
            self.pool.send_weights([index])
        self._samplers[index] = _WorkerState(self.pool.workers[index], lost.losses + 1)
        if lost.requests:
            self._send(self._samplers[index], lost.requests, lost.in_share)
