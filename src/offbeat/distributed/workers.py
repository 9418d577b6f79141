"""Starts processes on the cluster, calls them, and ends them."""

import importlib.metadata
import logging
import logging.handlers
import queue
from collections.abc import Callable, Sequence
from typing import Any

import ray
import torch
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from offbeat.distributed.placement import reserve
from offbeat.distributed.transfer import ModelFiles, listing
from offbeat.errors import InputError, RunError

log = logging.getLogger("offbeat")

POLL_SECONDS = 0.02


class Worker:
    """A worker is one remote process. Its warnings go back with its results, to be shown to the user."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        log.addHandler(logging.handlers.QueueHandler(self._warnings))

    def call(self, method: str, *arguments: Any) -> tuple[Any, list[str]]:
        result = getattr(self, method)(*arguments)
        return result, [self._warnings.get().getMessage() for _ in range(self._warnings.qsize())]

    def version(self) -> str:
        return importlib.metadata.version("offbeat")

    def listing(self, model: str) -> dict[str, tuple[int, int]]:
        return listing(model)


class WorkerGroup:
    """Holds every worker of a run."""

    def __init__(self, needs: dict[str, float]) -> None:
        self.needs = needs
        self._rooms: dict[Any, PlacementGroup] = {}  # by worker
        self._warned: set[str] = set()

    def start(self, kind: type[Worker], count: int, name: str) -> list[Any]:
        """Start workers near each other. Ray's own tools list them as "offbeat-<name>-<number>-…"."""
        room = reserve(self.needs, count)
        remote: Any = ray.remote(num_cpus=self.needs["CPU"], num_gpus=self.needs.get("GPU", 0))(kind)
        workers = [
            remote.options(
                name=f"offbeat-{name}-{index}-{room.id.hex()[:8]}",
                scheduling_strategy=PlacementGroupSchedulingStrategy(room, index),
            ).remote(int(self.needs["CPU"]))
            for index in range(count)
        ]
        self._rooms |= dict.fromkeys(workers, room)
        return workers

    def end(self, worker: Any) -> None:
        room = self._rooms.pop(worker)
        ray.kill(worker)
        if room not in self._rooms.values():
            remove_placement_group(room)

    def close(self) -> None:
        for worker in list(self._rooms):
            self.end(worker)

    def result(self, reply: ray.ObjectRef) -> Any:
        """Return a result, or raise the worker's own error, or Ray's if the worker is gone."""
        try:
            result, warnings = ray.get(reply)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        for warning in warnings:
            if warning not in self._warned:  # every worker says the same
                self._warned.add(warning)
                log.warning(warning)
        return result

    def results(
        self, replies: Sequence[ray.ObjectRef], on_wait: Callable[[], None] = lambda: None
    ) -> list[Any]:
        """Wait for all replies, but fail with the first worker that does, since the others may be waiting for it."""
        found: dict[ray.ObjectRef, Any] = {}
        waiting = list(replies)
        while waiting:
            on_wait()
            done, waiting = ray.wait(waiting, timeout=POLL_SECONDS)
            found |= {reply: self.result(reply) for reply in done}
        return [found[reply] for reply in replies]

    def ask_all(self, workers: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
        return self.results([worker.call.remote(method, *arguments) for worker in workers])

    def check_installed(self, workers: Sequence[Any]) -> None:
        ours = importlib.metadata.version("offbeat")
        try:
            others = set(self.ask_all(workers, "version")) - {ours}
        except ray.exceptions.RayActorError as error:
            raise RunError(
                f"A worker could not start: {last_line(error)} Is offbeat[cluster] installed on every machine?"
            ) from error
        if others:
            raise InputError(
                f"A worker has offbeat {min(others)}, and this is {ours}. Install the same everywhere."
            )

    def model_for(self, workers: Sequence[Any], model: str) -> list[ModelFiles]:
        files, ours = ModelFiles(model), listing(model)
        lacking = [theirs != ours for theirs in self.ask_all(workers, "listing", model)]
        sent = files.sent() if any(lacking) else files
        return [sent if lacks else files for lacks in lacking]


def last_line(error: BaseException) -> str:
    """Cut one of Ray's messages, which hold whole tracebacks, down to its cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1].strip().rstrip(".")[:300] + "."
