"""Samplers on the cluster. They hold nothing that cannot be sent again, so a lost one is simply replaced."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import ray
import torch

from offbeat.config import Config, load_config
from offbeat.distributed.crew import Crew, Host, as_they_come, last_line
from offbeat.distributed.dealing import deal_requests, in_order
from offbeat.distributed.parcels import ModelFiles, get_tensors
from offbeat.errors import LearnerLost, RunError
from offbeat.inference import PlainSampler, Sampler, VllmSampler, make_sampler
from offbeat.inference.self_check import choose_path
from offbeat.models import load_policy, load_tokenizer
from offbeat.records import Request, Sample
from offbeat.trainer.workers import analyst_config, load_analyst

log = logging.getLogger("offbeat")

_REPLACEMENTS = 3  # for one share of one batch


class SamplerHost(Host):
    def load_model(self, config: Config, model: ModelFiles) -> bool:
        """Returns whether it had to take the plain path."""
        with model.opened() as name:
            config = dataclasses.replace(config, model=name)
            if config.rollout.engine == "vllm":
                sampler: Sampler = VllmSampler(config, gpu_share=0.5 if analyst_config(config) else 0.85)
            else:
                self.policy = load_policy(config, load_tokenizer(config), trainable=False)
                choose_path(self.policy, config)
                sampler = make_sampler(self.policy, config)
        self.samplers: dict[str, Any] = {"policy": sampler}
        return isinstance(sampler, PlainSampler)

    def load_analyst(self, config: Config, model: ModelFiles) -> None:
        with model.opened() as name:
            self.samplers["analyst"] = load_analyst(load_config(config, {"mel.analyst": name}))

    @torch.no_grad()
    def take(self, parcels: list[ray.ObjectRef]) -> None:
        if isinstance(sampler := self.samplers["policy"], VllmSampler):
            sampler.load(get_tensors(parcels))
        else:
            for name, weight in get_tensors(parcels):
                self.policy.parameters[name].copy_(weight)

    def sample(self, role: str, requests: list[Request], parcels: list[ray.ObjectRef]) -> list[list[Sample]]:
        """`parcels` are the weights to sample with, or nothing if this sampler has them."""
        if parcels:
            self.take(parcels)
        return self.samplers[role].sample(requests)


class Samplers:
    def __init__(self, crew: Crew, config: Config, on_tokens: Callable[[int], None]) -> None:
        assert config.cluster is not None
        self.crew, self.config, self.on_tokens = crew, config, on_tokens
        self.workers = [self._hire() for _ in range(config.cluster.samplers)]
        self._parcels: list[ray.ObjectRef] = []  # kept until the next sync, for a replacement
        self._up_to_date: set[Any] = set()

    def _hire(self) -> Any:
        # Room of its own, so that it can go to another machine if this one is lost.
        return self.crew.hire(SamplerHost, 1, "sampler")[0]

    def load(self, workers: Sequence[Any]) -> list[ray.ObjectRef]:
        config = self.config
        self.crew.check_installed(workers)
        models = {"load_model": config.model, "load_analyst": config.mel and config.mel.analyst}
        return [
            worker.call.remote(method, config, files)
            for method, model in models.items()
            if model
            for worker, files in zip(workers, self.crew.model_for(workers, str(model)), strict=True)
        ]

    def use(self, parcels: list[ray.ObjectRef]) -> None:
        """Each sampler fetches the weights with its next request, so the learners need not wait for that."""
        self._parcels, self._up_to_date = parcels, set()

    def sample(self, requests: Sequence[Request], role: str = "policy") -> list[list[Sample]]:
        hands = deal_requests(requests, len(self.workers))
        results: list[list[list[Sample]]] = [[] for _ in hands]
        unfinished = [index for index, hand in enumerate(hands) if hand]
        for replaced in range(_REPLACEMENTS + 1):
            asked = {
                self._ask(index, role, [requests[i] for i in hands[index]]): index for index in unfinished
            }
            lost = {}
            for reply in as_they_come(list(asked), lambda: self.on_tokens(0)):
                try:
                    results[asked[reply]] = groups = self.crew.result(reply)
                    self.on_tokens(sum(len(sample.token_ids) for group in groups for sample in group))
                except ray.exceptions.RayActorError as error:
                    lost[asked[reply]] = error
                except ray.exceptions.ObjectLostError as error:
                    raise LearnerLost("A learner was lost, with the weights that it was sending.") from error
            if not (unfinished := list(lost)):
                break
            for index, cause in lost.items():
                if replaced == _REPLACEMENTS:
                    raise RunError(
                        f"A sampler was lost {replaced + 1} times on one batch: {last_line(cause)}"
                    )
                self._replace(index)
        return in_order(hands, results)

    def _ask(self, index: int, role: str, requests: list[Request]) -> ray.ObjectRef:
        worker = self.workers[index]
        parcels = [] if worker in self._up_to_date else self._parcels
        self._up_to_date.add(worker)
        return worker.call.remote("sample", role, requests, parcels)

    def _replace(self, index: int) -> None:
        self.crew.dismiss(self.workers[index])
        self.workers[index] = self._hire()
        log.warning(
            "Sampler %d was lost. A new one does its share again, with the same weights and seeds.", index
        )
        try:
            self.crew.results(self.load([self.workers[index]]))
        except ray.exceptions.RayActorError as error:
            raise RunError(f"The new sampler was lost too: {last_line(error)}") from error


@dataclasses.dataclass(frozen=True)
class Analysts:
    """The same workers, asked for their other model."""

    samplers: Samplers

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        return self.samplers.sample(requests, "analyst")
