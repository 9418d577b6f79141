"""What holds the weights: a sampler and a learner, here in one process. `cluster/` offers the same on Ray."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch

from offbeat.algorithms import Method
from offbeat.config import Config
from offbeat.inference import Sampler, VllmSampler, make_sampler
from offbeat.inference.self_check import choose_path
from offbeat.learner import Learner, Learning
from offbeat.models import Policy, load_policy, load_tokenizer

T = TypeVar("T")


class Workers(Protocol):
    sampler: Sampler
    analyst: Sampler | None  # of `mel.analyst`
    hardware: dict[str, Any]

    @property
    def learner(self) -> Learning: ...

    def sampling_with(self, version: int, step: int) -> contextlib.AbstractContextManager[None]:
        """Give the sampler `version`: the learner's present weights if that is `step`, or else its first."""

    def meanwhile(self, sampling: Callable[[], None]) -> None:
        """Sample while the learner goes on, if the two can work at once."""

    def wait(self) -> None:
        """Until that sampling is done. Raises whatever stopped it."""

    def in_foreground(self, work: Callable[[], T]) -> T:
        """For that sampling to have something done on the loop's own thread."""


class OneProcess:
    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        method: Method,
        on_tokens: Callable[[int], None],
        on_pass: Callable[[], None],
    ) -> None:
        self.policy = load_policy(config, tokenizer)
        choose_path(self.policy, config)
        self.sampler = make_sampler(self.policy, config, on_tokens)
        self.analyst = load_analyst(config, on_tokens)
        self.learner = Learner(self.policy, method, config, on_pass)
        self.hardware = describe_hardware(self.policy)
        self._version_sent: int | None = None
        if config.needs_starting_model:
            self.policy.remember_start()

    @contextlib.contextmanager
    def sampling_with(self, version: int, step: int) -> Iterator[None]:
        with self.policy.as_started() if version != step else contextlib.nullcontext():
            # Our own samplers run the learner's very model.
            if isinstance(self.sampler, VllmSampler) and version != self._version_sent:
                self.sampler.load(self.policy.merged_weights())
                self._version_sent = version
            yield

    def meanwhile(self, sampling: Callable[[], None]) -> None:
        sampling()

    def wait(self) -> None:
        """Nothing is ever left running."""

    def in_foreground(self, work: Callable[[], T]) -> T:
        return work()


def analyst_config(config: Config) -> Config | None:
    if not (config.mel and config.mel.analyst):
        return None
    rollout = dataclasses.replace(config.rollout, engine="offbeat")  # a process has room for one vLLM
    return dataclasses.replace(config, model=config.mel.analyst, lora=None, rollout=rollout)


def load_analyst(config: Config, on_tokens: Callable[[int], None] = lambda _: None) -> Sampler | None:
    if (own := analyst_config(config)) is None:
        return None
    policy = load_policy(own, load_tokenizer(own), trainable=False)
    choose_path(policy, own)
    return make_sampler(policy, own, on_tokens)


def describe_hardware(policy: Policy) -> dict[str, Any]:
    device = policy.device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu_kernels": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "dtype": str(policy.dtype).removeprefix("torch."),
        "path": "tuned" if policy.tuned else "plain",
    }
