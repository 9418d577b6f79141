"""Lets a caller use the cluster's learners as if they were one."""

import dataclasses
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ray
import torch
from torch import Tensor

from offbeat.algorithms import Loss
from offbeat.config import LearnerSettings, ModelSettings
from offbeat.config.schema import Cluster
from offbeat.distributed.balancing import balance_samples, in_order
from offbeat.distributed.broadcast import BucketLayout
from offbeat.distributed.learner_worker import LearnerWorker
from offbeat.distributed.transfer import append_piece, pack, pickled, piece_starts, unpack
from offbeat.distributed.workers import POLL_SECONDS, WorkerGroup, last_line
from offbeat.errors import InputError, LearnerLost, RunError
from offbeat.learner import LossOutput, ReferenceStats, StepOutput
from offbeat.models import is_out_of_memory
from offbeat.pictures import portable
from offbeat.runs import checkpoints
from offbeat.runs.writing import Saving
from offbeat.samples import TrainSample

T = TypeVar("T")


class RemoteLearner:
    """This is the `Learner` whose work is done by one or more workers, each on its share of the samples."""

    def __init__(
        self, group: WorkerGroup, cluster: Cluster, model: ModelSettings, on_pass: Callable[[], None]
    ) -> None:
        self.group, self.cluster, self.model, self.on_pass = group, cluster, model, on_pass
        together = cluster.tensor_parallel if cluster.colocate else 1
        self.workers = group.start(LearnerWorker, "learner", cluster.learners, together=together)
        self.max_tokens = 0
        self.on_wait: Callable[[], None] = lambda: None
        self._latest: list[ray.ObjectRef] = []  # the replies to the last call, which may be under way
        self._failure: Exception | None = None
        self._loss: Loss | None = None  # the one that the workers hold

    def start(self, settings: LearnerSettings, meeting_file: str | None) -> dict[str, Any]:
        """Load the model on every learner, and return the first learner's hardware."""
        group, workers = self.group, self.workers
        group.check_installed(workers)
        group.send_model(workers, str(self.model.model))
        group.ask_all(workers, "load_model", self.model, self.cluster.colocate)
        self.place = group.ask_all(workers[:1], "open_store", meeting_file)[0]
        replies = [
            worker.call.remote("start_learner", self.place, rank, len(workers), settings)
            for rank, worker in enumerate(workers)
        ]
        hardware, self.max_tokens = group.results(replies)[0]
        return hardware

    def add_frozen(self, role: str, model: ModelSettings) -> None:
        self.group.send_model(self.workers, str(model.model))
        self.group.ask_all(self.workers, "add_frozen", role, model)

    def forward_backward(self, samples: Sequence[TrainSample], loss: Loss) -> LossOutput:
        if loss.function and loss is not self._loss:  # a slip shows here, before it can strand the workers
            loss.function(torch.full([2], -1.0, requires_grad=True), torch.full([2], -1.5), torch.ones(2))
        payload, self._loss = None if loss is self._loss else pickled(loss), None
        shares, outputs = self._share(("forward_backward",), samples, payload)
        self._loss = loss
        return LossOutput(
            outputs[0].loss,  # which is already that of all
            sum(output.clipped_tokens for output in outputs),
            in_order(shares, [output.logprobs for output in outputs]),
        )

    def optim_step(self, lr: float) -> StepOutput:
        # `on_wait` could raise, and then the caller would not know that the weights had changed.
        return self._call([("learn", "optim_step", lr)] * len(self.workers), on_wait=lambda: None)[0]

    def logprobs(self, samples: Sequence[TrainSample], reference: bool = False) -> list[list[float]]:
        return in_order(*self._share(("learn", "logprobs"), samples, reference))

    def frozen_logprobs(self, samples: Sequence[TrainSample], role: str) -> list[list[float]]:
        return in_order(*self._share(("learn", "frozen_logprobs"), samples, role))

    def reference_stats(self, samples: Sequence[TrainSample]) -> list[ReferenceStats]:
        return in_order(*self._share(("learn", "reference_stats"), samples))

    def _share(
        self, method: tuple[str, ...], samples: Sequence[TrainSample], *arguments: Any
    ) -> tuple[list[list[int]], list[Any]]:
        self.on_pass()
        shares = balance_samples(samples, len(self.workers))
        return shares, self._call(
            [(*method, portable([samples[i] for i in one]), *arguments) for one in shares]
        )

    def ask(self, *call: Any) -> Any:
        """Call all the learners, and return the first one's answer."""
        return self._call([call] * len(self.workers))[0]

    def _call(self, calls: Sequence[tuple[Any, ...]], on_wait: Callable[[], None] | None = None) -> list[Any]:
        """Make one call on each learner, or on as many of the first ones as there are calls."""
        if self._failure:
            raise self._failure
        self._latest = [worker.call.remote(*call) for worker, call in zip(self.workers, calls, strict=False)]
        return self._results(self._latest, on_wait or self.on_wait)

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
            file: {name: _RemoteTensor(self, file, name, *form) for name, form in shapes.items()}
            for file, shapes in self.ask("shapes").items()
        }

    def weights(self, reference: bool = False, merged: bool = False) -> list[BucketLayout]:
        """Have the first learner keep the weights for samplers, and give their layout."""
        return self.ask("keep_weights", reference, merged)

    def _see(self, folder: Path) -> list[bool]:
        """Find which learners share a folder with the driver, and not only its name."""
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-") as probe:
            return self._call([("sees", Path(probe.name).resolve())] * len(self.workers))

    def save(self, folder: Path) -> Saving:
        """Have each learner write its own share or, if they cannot see the folder, write the tensors here."""
        if not all(self._see(folder)):
            return checkpoints.write_whole(folder, self.tensors())
        self.ask("save", folder.resolve())
        return _RemoteSaving(self)

    def load(self, folder: Path, only_weights: bool = False) -> None:
        if all(self._see(folder)):
            self.ask("learn", "load", folder.resolve(), only_weights)
        else:
            tensors = self.tensors()
            checkpoints.read_into(folder, {"weights": tensors["weights"]} if only_weights else tensors)
            self.ask("cast")

    def save_model(self, folder: Path) -> None:
        """Have the first learner save the model. If it cannot see the folder, its files come here in pieces."""
        folder.mkdir()
        shared = self._see(folder)[0]
        try:
            self.group.send_model(self.workers[:1], str(self.model.model))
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


@dataclasses.dataclass
class _RemoteSaving:
    """Asks the learners, between their other calls, whether they have written their shares."""

    learners: RemoteLearner
    abandoned: bool = False

    def result(self) -> dict[str, str]:
        group, workers = self.learners.group, self.learners.workers
        while True:
            try:
                written = group.results([worker.call.remote("saved") for worker in workers], self._go_on)
            except ray.exceptions.RayError as error:
                raise OSError("a learner was lost") from error
            if None not in written:
                return {file: digest for own in written for file, digest in _raising(own).items()}
            time.sleep(POLL_SECONDS)

    def _go_on(self) -> None:
        if self.abandoned or self.learners._failure:  # after a failure, some may never answer
            raise OSError("the learners have stopped")

    def abandon(self) -> None:
        self.abandoned = True


@dataclasses.dataclass(frozen=True)
class _RemoteTensor:
    """Lets checkpoints be written and read a tensor at a time, by the code that does it for one process."""

    learners: RemoteLearner
    file: str
    name: str
    shape: torch.Size
    dtype: torch.dtype

    def cpu(self) -> Tensor:
        return unpack(self.learners.ask("read", self.file, self.name))

    def copy_(self, source: Tensor) -> None:
        self.learners.ask("write", self.file, self.name, ray.put(pack(source)))
