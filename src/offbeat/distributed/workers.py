"""Starts processes on the cluster, calls them, and ends them."""

import contextlib
import dataclasses
import importlib.metadata
import logging
import logging.handlers
import os
import queue
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from offbeat.config import ModelSettings
from offbeat.distributed.broadcast import Channel
from offbeat.distributed.placement import reserve
from offbeat.distributed.rendezvous import Place, join_store
from offbeat.distributed.transfer import append_piece, listing, piece_starts, read_piece
from offbeat.errors import InputError, RunError
from offbeat.models import LanguageModel, load_model, load_tokenizer
from offbeat.models.processor import add_processor

log = logging.getLogger("offbeat")

POLL_SECONDS = 0.02


class Route(NamedTuple):
    """A route tells a worker which channel to use. A channel with other members has another name."""

    place: Place
    lane: str  # a worker keeps one channel open in each
    name: str
    size: int
    device: str


class Worker:
    """A worker is one remote process. Its warnings go back with its results, to be shown to the user."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        log.addHandler(logging.handlers.QueueHandler(self._warnings))
        self.store: Any = None
        self._channels: dict[str, Channel] = {}  # by lane
        self._inboxes: dict[str, tempfile.TemporaryDirectory[str]] = {}  # by the model that they hold

    def call(self, method: str, *arguments: Any) -> tuple[Any, list[str]]:
        result = getattr(self, method)(*arguments)
        return result, [self._warnings.get().getMessage() for _ in range(self._warnings.qsize())]

    def version(self) -> str:
        return importlib.metadata.version("offbeat")

    def listing(self, model: str) -> dict[str, tuple[int, int]]:
        return listing(model)

    def visible_gpus(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def take_piece(self, model: str, file: str, piece: bytes) -> None:
        if model not in self._inboxes:
            self._inboxes[model] = tempfile.TemporaryDirectory(prefix="offbeat-")
        append_piece(Path(self._inboxes[model].name, file), piece)

    @contextlib.contextmanager
    def opened(self, settings: ModelSettings) -> Iterator[ModelSettings]:
        """Point the settings at their model's files, if they were sent here, and delete those afterwards."""
        with self._inboxes.pop(str(settings.model), contextlib.nullcontext(settings.model)) as name:
            yield dataclasses.replace(settings, model=name)

    def store_at(self, place: Place) -> Any:
        self.store = self.store or join_store(place)
        return self.store

    @contextlib.contextmanager
    def channel(self, route: Route, rank: int) -> Iterator[Channel]:
        """Use a route's channel, which stays open for the next time unless something fails."""
        if route.lane in self._channels and self._channels[route.lane].name != route.name:
            self._channels.pop(route.lane).close()
        channel = self._channels.pop(route.lane, None) or Channel(
            self.store_at(route.place), route.name, rank, route.size, route.device
        )
        try:
            yield channel
        except BaseException:
            channel.close()
            raise
        self._channels[route.lane] = channel


class WorkerGroup:
    """Holds every worker of a run. Room comes in slots, each with the cores and any GPU of one learner."""

    def __init__(self, slot: dict[str, float]) -> None:
        self.slot = slot
        self._rooms: dict[Any, PlacementGroupSchedulingStrategy] = {}  # by worker
        self._warned: set[str] = set()

    def start(
        self, kind: type[Worker], name: str, count: int = 1, slots: int = 1, together: int = 1
    ) -> list[Any]:
        """Start workers of `slots` slots each, near each other, and each run of `together` on one machine."""
        needs = {resource: slots * amount for resource, amount in self.slot.items()}
        group = reserve(
            {resource: together * amount for resource, amount in needs.items()}, count // together
        )
        options = {"num_cpus": needs["CPU"], "num_gpus": needs.get("GPU", 0)}
        rooms = (PlacementGroupSchedulingStrategy(group, index // together) for index in range(count))
        return [self._start(kind, f"{name}-{n}", room, slots, options) for n, room in enumerate(rooms)]

    def start_beside(self, kind: type[Worker], name: str, owners: Sequence[Any]) -> Any:
        """Start a worker on the cores and GPUs of others, which are together. Ray cannot share several GPUs."""
        options: dict[str, Any] = {"num_cpus": 0}
        if "GPU" in self.slot:
            visible = {"CUDA_VISIBLE_DEVICES": ",".join(self.ask_all(owners, "visible_gpus"))}
            options["runtime_env"] = {
                "env_vars": visible | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
            }
        return self._start(kind, f"{name}-0", self._rooms[owners[0]], len(owners), options)

    def _start(
        self,
        kind: type[Worker],
        name: str,
        room: PlacementGroupSchedulingStrategy,
        slots: int,
        options: dict[str, Any],
    ) -> Any:
        """Ray's own tools list the worker as "offbeat-<name>-…"."""
        remote: Any = ray.remote(kind)
        placed = remote.options(
            name=f"offbeat-{name}-{uuid.uuid4().hex[:8]}", scheduling_strategy=room, **options
        )
        worker = placed.remote(slots * int(self.slot["CPU"]))
        self._rooms[worker] = room
        return worker

    def end(self, worker: Any) -> None:
        group = self._rooms.pop(worker).placement_group
        ray.kill(worker)
        if all(room.placement_group is not group for room in self._rooms.values()):
            remove_placement_group(group)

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

    def send_model(self, workers: Sequence[Any], model: str) -> None:
        """Send a model's folder to the workers that cannot see it, for their next `opened`."""
        ours, theirs = listing(model), self.ask_all(workers, "listing", model)
        lacking = [worker for worker, seen in zip(workers, theirs, strict=True) if seen != ours]
        for file, (size, _) in ours.items() if lacking else ():
            for start in piece_starts(size):
                self.ask_all(
                    lacking, "take_piece", model, file, ray.put(read_piece(Path(model, file), start))
                )


def last_line(error: BaseException) -> str:
    """Cut one of Ray's messages, which hold whole tracebacks, down to its cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1].strip().rstrip(".")[:300] + "."


def load_on_worker(settings: ModelSettings, trainable: bool = True) -> LanguageModel:
    tokenizer = load_tokenizer(settings)
    if settings.processor_kwargs is not None:
        add_processor(tokenizer, settings, "The data")
    return load_model(settings, tokenizer, trainable)
