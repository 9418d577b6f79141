"""Lets the loop use the cluster's learners as if they were one."""

import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ray
import torch
from torch import Tensor

from offbeat.algorithms import Method
from offbeat.config import Config
from offbeat.distributed.balancing import balance_samples, in_order
from offbeat.distributed.broadcast import Layout
from offbeat.distributed.learner_worker import LearnerWorker
from offbeat.distributed.transfer import append_piece, pack, pickled, piece_starts, unpack
from offbeat.distributed.workers import WorkerGroup, last_line
from offbeat.errors import InputError, LearnerLost, RunError
from offbeat.learner import ReferenceStats, Update
from offbeat.models import is_out_of_memory
from offbeat.pictures import portable
from offbeat.runs import checkpoints
from offbeat.samples import TrainSample

T = TypeVar("T")


class RemoteLearner:
    def __init__(self, group: WorkerGroup, config: Config, on_pass: Callable[[], None]) -> None:
        assert config.cluster is not None
        self.group, self.config, self.on_pass = group, config, on_pass
        together = config.cluster.tensor_parallel if config.cluster.colocate else 1
        self.workers = group.start(LearnerWorker, "learner", config.cluster.learners, together=together)
        self._latest: list[ray.ObjectRef] = []  # the replies to the last call, which may be under way
        self.max_tokens = 0
        self._failure: Exception | None = None
        self.on_wait: Callable[[], None] = lambda: None  # called while the workers are busy

    def load(self, method: Method, meeting_file: str | None) -> dict[str, Any]:
        """Load the model on every learner, and return the first learner's hardware."""
        group, workers = self.group, self.workers
        group.check_installed(workers)
        group.send_model(workers, str(self.config.model))
        group.ask_all(workers, "load_model", self.config)
        self.place, payload = group.ask_all(workers[:1], "open_store", meeting_file)[0], pickled(method)
        replies = [
            worker.call.remote("start_learner", self.place, rank, len(workers), payload)
            for rank, worker in enumerate(workers)
        ]
        hardware, self.max_tokens = group.results(replies)[0]
        return hardware

    def step(self, samples: Sequence[TrainSample], step: int) -> Update:
        shares, updates = self._share("step", samples, step)
        return dataclasses.replace(
            updates[0],  # the loss and the gradient's norm are already those of all
            clipped_tokens=sum(update.clipped_tokens for update in updates),
            logprobs=in_order(shares, [update.logprobs for update in updates]),
        )

    def logprobs(self, samples: Sequence[TrainSample], reference: bool = False) -> list[list[float]]:
        return in_order(*self._share("logprobs", samples, reference))

    def reference_stats(self, samples: Sequence[TrainSample]) -> list[ReferenceStats]:
        return in_order(*self._share("reference_stats", samples))

    def _share(
        self, method: str, samples: Sequence[TrainSample], *arguments: Any
    ) -> tuple[list[list[int]], list[Any]]:
        self.on_pass()
        shares = balance_samples(samples, len(self.workers))
        return shares, self._call(
            [("learn", method, portable([samples[i] for i in share]), *arguments) for share in shares]
        )

    def ask(self, *call: Any) -> Any:
        """Call all the learners, and return the first one's answer."""
        return self._call([call] * len(self.workers))[0]

    def _call(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Make one call on each learner, or on as many of the first ones as there are calls."""
        if self._failure:
            raise self._failure
        self._latest = [worker.call.remote(*call) for worker, call in zip(self.workers, calls, strict=False)]
        return self._results(self._latest, self.on_wait)

    def wait_until_idle(self) -> None:
        """Wait for any step under way, and raise if it fails or a learner is gone. `on_wait` may call this."""
        if self._failure:
            raise self._failure
        self._results(
            [*self._latest, *(worker.call.remote("version") for worker in self.workers)], lambda: None
        )

    def _results(self, replies: Sequence[ray.ObjectRef], on_wait: Callable[[], None]) -> list[Any]:
        try:
            return self.group.results(replies, on_wait)
        except Exception as error:
            explained = isinstance(error, InputError | RunError)
            failure = error if explained else lost_to(error, self.max_tokens)
            if len(self.workers) > 1 or not explained:  # the others may be waiting in a collective for ever
                self._failure = failure
            raise failure from (None if explained else error)

    def tensors(self) -> dict[str, dict[str, "_RemoteTensor"]]:
        return {
            file: {name: _RemoteTensor(self, file, name, shape) for name, shape in shapes.items()}
            for file, shapes in self.ask("shapes").items()
        }

    def weights(self, reference: bool = False) -> list[Layout]:
        """Have the first learner keep the weights for samplers, and give their layout."""
        return self.ask("keep_weights", reference)

    def _see(self, folder: Path) -> list[bool]:
        """Find which learners share a folder with the driver, and not only its name."""
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-") as probe:
            return self._call([("sees", Path(probe.name).resolve())] * len(self.workers))

    def write_checkpoint(self, folder: Path, tensors: checkpoints.Tensors) -> dict[str, str]:
        """Have each learner write its own share or, if they cannot see the folder, write the tensors here."""
        if not all(self._see(folder)):
            return checkpoints.write_whole(folder, tensors)
        written = self._call([("write_checkpoint", folder.resolve())] * len(self.workers))
        return {file: digest for own in written for file, digest in _raising(own).items()}

    def read_checkpoint(self, folder: Path) -> None:
        if all(self._see(folder)):
            self.ask("read_checkpoint", folder.resolve())
        else:
            checkpoints.read_into(folder, self.tensors())
        self.ask("cast")

    def save_model(self, folder: Path) -> None:
        """Have the first learner save the model. If it cannot see the folder, its files come here in pieces."""
        folder.mkdir()
        shared = self._see(folder)[0]
        try:
            self.group.send_model(self.workers[:1], str(self.config.model))
        except ray.exceptions.RayActorError as error:
            raise lost_to(error, self.max_tokens) from error
        sizes = _raising(self.ask("save_model", folder.resolve() if shared else None))
        if not shared:
            try:
                for file, size in sizes.items():
                    for start in piece_starts(size):
                        append_piece(folder / file, self._call([("give_piece", file, start)])[0])
            finally:
                self._call([("empty_outbox",)])


def _raising(answer: T | OSError) -> T:
    if isinstance(answer, OSError):
        raise answer
    return answer


def lost_to(error: Exception, micro_batch_tokens: int) -> LearnerLost:
    if isinstance(error, ray.exceptions.RayActorError):
        return LearnerLost("A learner was lost.")
    if is_out_of_memory(error) and (half := micro_batch_tokens // 2):
        return LearnerLost(f"A learner ran out of memory; halving the micro-batch to {half} tokens.", half)
    return LearnerLost(f"A learner was lost or failed: {last_line(error)}")  # its peers fail when it dies


@dataclasses.dataclass(frozen=True)
class _RemoteTensor:
    """Lets checkpoints be written and read a tensor at a time, by the code that does it for one process."""

    learners: RemoteLearner
    file: str
    name: str
    shape: torch.Size

    def cpu(self) -> Tensor:
        return unpack(self.learners.ask("read", self.file, self.name))

    def copy_(self, source: Tensor) -> None:
        self.learners.ask("write", self.file, self.name, ray.put(pack(source)))
