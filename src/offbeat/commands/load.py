"""Opens a model or a run for a researcher's own loop, as `offbeat.load`."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from offbeat.chat.template import ChatTemplate
from offbeat.commands.weights import Step, choose_weights
from offbeat.config import ModelSettings, load_config
from offbeat.config.api import refuse_api
from offbeat.errors import InputError
from offbeat.inputs.budget import default_max_tokens
from offbeat.trainer.setup import check_installed

if TYPE_CHECKING:
    from offbeat.policy import Policy

# These are a run's ways to watch and place its training. The first two would keep a copy of the starting weights.
_NOT_INHERITED = {"log.kl_share": 0, "schedule.offline": False, "log.trackers": [], "cluster": None}


def load(model_or_run: Any, functions: Mapping[str, Any], settings: dict[str, Any], step: Step) -> "Policy":
    """`functions` are the run's Python objects."""
    if "model" in settings:
        raise InputError("offbeat.load takes the model as its first argument. Leave model= out.")
    run, base, weights = choose_weights(model_or_run, {}, step)
    config = load_config(base, _NOT_INHERITED, functions, settings)
    refuse_api(config.api)
    check_installed(config)

    import torch

    from offbeat import models
    from offbeat.algorithms import Objective
    from offbeat.policy import Policy
    from offbeat.policy.starting import as_checkpointed, check_before_loading

    fits = run and config.lora == run.config.lora
    if weights.checkpoint and not (fits or weights.folder):
        raise InputError(
            f"{weights.checkpoint} fits only the run's own lora. Leave lora out, or load what `offbeat export` writes."
        )
    checkpoint = weights.checkpoint_to_read(torch.float32) if fits else None
    config = as_checkpointed(
        dataclasses.replace(config, model=str(weights.folder or config.model)), checkpoint
    )
    if any(key.startswith("algorithm") for key in settings):
        Objective(config.algorithm)  # so that a slip in the user's functions shows now
    check_before_loading(config)
    tokenizer = models.load_tokenizer(model := ModelSettings.of(config))
    if config.rollout.max_tokens is None:
        context = models.context_length(models.load_architecture(model))
        budget = default_max_tokens(config, ChatTemplate(tokenizer, config.data), context)
        config = load_config(config, {"rollout.max_tokens": budget})
    with contextlib.ExitStack() as on_failure:
        policy = on_failure.enter_context(Policy(config, tokenizer))
        if checkpoint:
            policy.learner.load(checkpoint, only_weights=True)
        on_failure.pop_all()
    return policy
