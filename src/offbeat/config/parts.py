"""Defines the few settings that a model, a sampler and a learner each take, so that each can be used alone."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from offbeat.config.kinds import parse_model
from offbeat.config.schema import Config, Lora, Optim, Speed


@dataclass(frozen=True)
class ModelSettings:
    """These say which model to load, where, and in what form. All but the last are config keys."""

    model: str | None = None
    trust_remote_code: bool = False
    device: str = "auto"
    dtype: str = "auto"
    lora: Lora | None = None
    seed: int = 0  # of new adapters
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # they may change how a turn ends
    processor_kwargs: dict[str, Any] | None = None
    # A QLoRA adapter that only samples stays on its quantised base, unless merged weights will be sent to it.
    keep_quantised: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", parse_model(self.model, "model"))

    @classmethod
    def of(cls, config: Config) -> Self:
        same = ("model", "trust_remote_code", "device", "dtype", "lora", "seed")
        return cls(
            **{key: getattr(config, key) for key in same},
            chat_template_kwargs=config.data.chat_template_kwargs,
            processor_kwargs=config.data.processor_kwargs,
            keep_quantised=not config.cluster and config.rollout.engine != "vllm",
        )

    def frozen(self, model: str) -> Self:
        """Give the settings of another model, which runs beside this one on text and is not trained."""
        return dataclasses.replace(self, model=model, lora=None, processor_kwargs=None, keep_quantised=True)


@dataclass(frozen=True)
class FrozenModel:
    """A method may need this beside the policy. It gets a sampler, or else it scores where the learner works."""

    name: str
    samples: bool


@dataclass(frozen=True)
class MemoryUse:
    """This is what else takes a GPU's memory. The automatic cache and micro-batch leave room for it."""

    optimiser: str = "adamw"
    reference: bool = False  # the starting weights
    other_models: bool = False  # frozen ones, which only a method knows of
    cluster: bool = False  # a learner then holds only a share of the weights
    colocated: bool = False  # a learner's process and a sampler's share the GPU

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(
            config.optim.name,
            config.needs_reference_model,
            cluster=bool(config.cluster),
            colocated=bool(config.cluster and config.cluster.colocate),
        )


@dataclass(frozen=True)
class SamplerSettings:
    """These choose a sampler's engine, and the size of its cache."""

    engine: Literal["offbeat", "vllm"] = "offbeat"
    cache_gib: float | None = None
    speed: Speed = field(default_factory=Speed)
    memory: MemoryUse = MemoryUse()
    lockstep: bool = False  # a cluster's workers decode in step, so that an interrupted run repeats

    @classmethod
    def of(cls, config: Config) -> Self:
        rollout, lockstep = config.rollout, bool(config.schedule.max_staleness) and not config.has_turns
        return cls(rollout.engine, rollout.cache_gib, config.speed, MemoryUse.of(config), lockstep)


@dataclass(frozen=True)
class LearnerSettings:
    """These choose a learner's optimiser and kernels, and whether it keeps the starting weights as a reference."""

    optim: Optim = field(default_factory=Optim)
    speed: Speed = field(default_factory=Speed)
    reference: bool = False
    memory: MemoryUse = MemoryUse()

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.optim, config.speed, config.needs_reference_model, MemoryUse.of(config))


def longest_sequence(config: Config, prompt_tokens: int) -> int:
    """Count the most tokens that one sequence can have, given the longest prompt's."""
    lesson = config.rollout.max_tokens + config.mel.max_tokens if config.mel else 0
    return prompt_tokens + config.rollout.max_tokens + lesson
