"""Loads the samplers and the learner that a config asks for, in this process or on a cluster."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from offbeat.config import Config, LearnerSettings, ModelSettings, SamplerSettings
from offbeat.config.parts import FrozenModel
from offbeat.inference import Sampler, load_sampler
from offbeat.learner import Learner, LocalLearner
from offbeat.models import adapters, hardware, load_model, load_tokenizer, loading, sources
from offbeat.policy.fit import check_fit
from offbeat.runs.checkpoints import stored_shapes


def check_before_loading(config: Config) -> None:
    """Refuse a device, a cluster, adapters or a size that cannot work, which takes no weights to find out."""
    if config.cluster is None or config.cluster.address == "local":
        hardware.choose_device(config.device)
    else:
        from offbeat.distributed.session import check_reachable

        check_reachable(config.cluster.address)
    if config.lora:
        adapters.check_adapters(loading.skeleton(settings := ModelSettings.of(config)), settings)
    if config.cluster is None and hardware.choose_device(config.device).type == "cuda":
        check_fit(config)


def as_checkpointed(config: Config, checkpoint: Path | None) -> Config:
    """Return the config that builds exactly the adapters that a run's checkpoint holds."""

    if checkpoint is None or not config.lora or sources.adapter_of(ModelSettings.of(config)):
        return config
    weights = stored_shapes(checkpoint, "weights")
    targets = adapters.held_targets(loading.skeleton(ModelSettings.of(config)), config.lora, weights)
    return dataclasses.replace(config, lora=dataclasses.replace(config.lora, targets=targets))


@contextlib.contextmanager
def start(
    config: Config,
    tokenizer: Any,
    others: Mapping[str, FrozenModel],
    on_tokens: Callable[[int], None],
    check: Callable[[], None],
) -> Iterator[tuple[dict[str, Sampler], Learner, dict[str, Any]]]:
    """Give the samplers by role, the learner, and a description of the hardware."""
    own, sampling, learning = ModelSettings.of(config), SamplerSettings.of(config), LearnerSettings.of(config)
    memory = dataclasses.replace(sampling.memory, other_models=bool(others))
    sampling, learning = (
        dataclasses.replace(sampling, memory=memory),
        dataclasses.replace(learning, memory=memory),
    )
    ours = dataclasses.replace(sampling, engine="offbeat")  # a process has room for one vLLM
    frozen = {role: (own.frozen(one.name), ours) for role, one in others.items() if one.samples}
    scoring = {role: own.frozen(one.name) for role, one in others.items() if not one.samples}
    if config.cluster:
        from offbeat.distributed.cluster import start_cluster

        # A worker loads the processor only if it has options, even empty ones.
        options = (own.processor_kwargs or {}) if hasattr(tokenizer, "processor") else None
        roles = {"policy": (dataclasses.replace(own, processor_kwargs=options), sampling), **frozen}
        with start_cluster(config.cluster, roles, learning, on_tokens, check, scoring) as parts:
            yield parts
        return

    def count_and_check(tokens: int) -> None:
        on_tokens(tokens)
        check()

    model = load_model(own, tokenizer)
    learner = LocalLearner(model, learning, check)
    for role, settings in scoring.items():
        learner.add_frozen(role, load_model(settings, load_tokenizer(settings), trainable=False))
    with contextlib.closing(load_sampler(model, sampling, count_and_check)) as sampler:
        samplers, path = {"policy": sampler}, "tuned" if learner.tune(sampler.tuned) else "plain"
        for role, (settings, _) in frozen.items():
            other = load_model(settings, load_tokenizer(settings), trainable=False)
            samplers[role] = load_sampler(other, ours, count_and_check)
        yield samplers, learner, model.hardware() | {"path": path}
