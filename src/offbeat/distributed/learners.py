"""Lets the loop use the cluster's learners as if they were one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
import torch
from torch import Tensor

from offbeat.algorithms import Method
from offbeat.config import Config, load_config
from offbeat.distributed.balancing import balance_samples, in_order
from offbeat.distributed.learner_worker import LearnerWorker
from offbeat.distributed.transfer import pack, pickled, unpack
from offbeat.distributed.workers import WorkerGroup, last_line
from offbeat.errors import InputError, LearnerLost, RunError
from offbeat.learner import ReferenceStats, Update
from offbeat.models import is_out_of_memory, load_model
from offbeat.records import TrainSample


class RemoteLearner:
    def __init__(
        self, group: WorkerGroup, config: Config, tokenizer: Any, on_pass: Callable[[], None]
    ) -> None:
        assert config.cluster is not None
        self.group, self.config, self.tokenizer, self.on_pass = group, config, tokenizer, on_pass
        self.workers = group.start(LearnerWorker, config.cluster.learners, "learner")
        self.max_tokens = 0
        self._failure: Exception | None = None
        self.on_wait: Callable[[], None] = lambda: None  # called while the workers are busy

    def load(self, method: Method, meeting_file: str | None) -> dict[str, Any]:
        """Load the model on every learner, and return the first learner's hardware."""
        group, workers = self.group, self.workers
        group.check_installed(workers)
        if len(workers) > 1:
            place = meeting_file or group.ask_all(workers[:1], "open_meeting")[0]
            ranks = enumerate(workers)
            group.results(
                [w.call.remote("meet", place, rank, len(workers), self.config.device) for rank, w in ranks]
            )
        payload = pickled(method)
        pairs = zip(workers, group.model_for(workers, str(self.config.model)), strict=True)
        replies = [worker.call.remote("load_model", self.config, model, payload) for worker, model in pairs]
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
            [("learn", method, [samples[i] for i in share], *arguments) for share in shares]
        )

    def ask(self, *call: Any) -> Any:
        """Call all the learners, and return the first one's answer."""
        return self._call([call] * len(self.workers))[0]

    def _call(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        if self._failure:
            raise self._failure
        try:
            replies = [worker.call.remote(*call) for worker, call in zip(self.workers, calls, strict=True)]
            return self.group.results(replies, self.on_wait)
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

    def restore(self, read_into: Callable[[Mapping[str, Mapping[str, Any]]], None]) -> None:
        read_into(self.tensors())
        self.ask("cast")

    def weights(self, reference: bool = False) -> list[ray.ObjectRef]:
        return self.ask("send_weights", reference)

    def save_model(self, folder: Path) -> None:
        """Save here, where the run folder is, through a copy of the model on this machine's CPU."""
        # bf16 halves the base under adapters, and leaves every trained weight in fp32.
        model = load_model(load_config(self.config, {"device": "cpu", "dtype": "bfloat16"}), self.tokenizer)
        for name, weight in self.tensors()["weights"].items():
            model.module.get_parameter(name).data = weight.cpu()
        model.save(folder, {})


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
