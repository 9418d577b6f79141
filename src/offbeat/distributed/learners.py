"""Learners on the cluster, which the loop uses as if they were one."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray
import torch
from torch import Tensor

from offbeat.algorithms import Method
from offbeat.config import Config, load_config
from offbeat.distributed.crew import Crew, last_line
from offbeat.distributed.dealing import deal_targets, in_order
from offbeat.distributed.learner_host import LearnerHost
from offbeat.distributed.parcels import pack, pickled, unpack
from offbeat.errors import InputError, LearnerLost, RunError
from offbeat.learner import ReferenceStats, Update
from offbeat.models import is_out_of_memory, load_policy
from offbeat.records import TrainSample


class Learners:
    def __init__(self, crew: Crew, config: Config, tokenizer: Any, on_pass: Callable[[], None]) -> None:
        assert config.cluster is not None
        self.crew, self.config, self.tokenizer, self.on_pass = crew, config, tokenizer, on_pass
        self.workers = crew.hire(LearnerHost, config.cluster.learners, "learner")
        self.max_tokens = 0
        self._failure: Exception | None = None

    def load(self, method: Method, meeting_file: str | None) -> dict[str, Any]:
        """Returns the first learner's hardware."""
        crew, workers = self.crew, self.workers
        crew.check_installed(workers)
        if len(workers) > 1:
            place = meeting_file or crew.ask_all(workers[:1], "open_meeting")[0]
            ranks = enumerate(workers)
            crew.results(
                [w.call.remote("meet", place, rank, len(workers), self.config.device) for rank, w in ranks]
            )
        parcel = pickled(method)
        pairs = zip(workers, crew.model_for(workers, str(self.config.model)), strict=True)
        replies = [worker.call.remote("load_model", self.config, model, parcel) for worker, model in pairs]
        hardware, self.max_tokens = crew.results(replies)[0]
        return hardware

    def step(self, targets: Sequence[TrainSample], step: int) -> Update:
        hands, updates = self._share("step", targets, step)
        return dataclasses.replace(
            updates[0],  # the loss and the gradient's norm are already those of all
            clipped_tokens=sum(update.clipped_tokens for update in updates),
            logprobs=in_order(hands, [update.logprobs for update in updates]),
        )

    def logprobs(self, targets: Sequence[TrainSample], as_started: bool = False) -> list[list[float]]:
        return in_order(*self._share("logprobs", targets, as_started)) if targets else []

    def drift(self, targets: Sequence[TrainSample]) -> list[ReferenceStats]:
        return in_order(*self._share("drift", targets)) if targets else []

    def _share(
        self, method: str, targets: Sequence[TrainSample], *arguments: Any
    ) -> tuple[list[list[int]], list[Any]]:
        self.on_pass()
        hands = deal_targets(targets, len(self.workers))
        return hands, self._call(
            [("learn", method, [targets[i] for i in hand], *arguments) for hand in hands]
        )

    def ask(self, *call: Any) -> Any:
        """The first learner's answer to a call that all of them take."""
        return self._call([call] * len(self.workers))[0]

    def _call(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        if self._failure:
            raise self._failure
        try:
            return self.crew.results(
                [w.call.remote(*call) for w, call in zip(self.workers, calls, strict=True)]
            )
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

    def restored(self) -> None:
        self.ask("learn", "restored")

    @torch.no_grad()
    def save_model(self, folder: Path) -> None:
        """Here, where the run folder is, through a copy of the model on this machine's CPU."""
        dtype = "bfloat16" if self.config.lora else "float32"  # which halves the base under adapters
        config = load_config(self.config, {"device": "cpu", "dtype": dtype})
        policy = load_policy(config, self.tokenizer)
        for name, weight in self.tensors()["weights"].items():
            policy.parameters[name].copy_(weight.cpu())
        policy.save(folder)


def lost_to(error: Exception, micro_batch_tokens: int) -> LearnerLost:
    if isinstance(error, ray.exceptions.RayActorError):
        return LearnerLost("A learner was lost.")
    if is_out_of_memory(error) and (half := micro_batch_tokens // 2):
        return LearnerLost(f"A learner ran out of memory; halving the micro-batch to {half} tokens.", half)
    return LearnerLost(f"A learner was lost or failed: {last_line(error)}")  # its peers fail when it dies


@dataclasses.dataclass(frozen=True)
class _RemoteTensor:
    """Lets checkpoints be written and read a tensor at a time, by the code that does it for one process."""

    learners: Learners
    file: str
    name: str
    shape: torch.Size

    def cpu(self) -> Tensor:
        return unpack(self.learners.ask("read", self.file, self.name))

    def copy_(self, source: Tensor) -> None:
        self.learners.ask("write", self.file, self.name, ray.put(pack(source)))
