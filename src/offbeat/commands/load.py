"""Opens a model or a run for a researcher's own loop, as `offbeat.load`."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from offbeat.commands.weights import Step, Weights, run_and_settings
from offbeat.config import ModelSettings, load_config
from offbeat.errors import InputError
from offbeat.trainer.setup import check_installed

if TYPE_CHECKING:
    from offbeat.policy import Policy

# These are a run's ways to watch and place its training. The first two would keep a copy of the starting weights.
_NOT_INHERITED = {"log.kl_share": 0, "schedule.offline": False, "log.trackers": [], "cluster": None}


def load(model_or_run: Any, functions: Mapping[str, Any], settings: dict[str, Any], step: Step) -> "Policy":
    """`functions` are the run's Python objects."""
    if "model" in settings:
        raise InputError("offbeat.load takes the model as its first argument. Leave model= out.")
    run, base = run_and_settings(model_or_run, {})
    config = load_config(base, _NOT_INHERITED, functions, settings)
    check_installed(config)
    weights = Weights.of(run, step)

    from offbeat.algorithms import Objective
    from offbeat.models import load_tokenizer
    from offbeat.policy import Policy
    from offbeat.policy.starting import as_checkpointed, check_before_loading
    from offbeat.runs.checkpoints import find_damage

    # A checkpoint has the weights in fp32, but it fits only the run's own adapters.
    checkpoint = weights.checkpoint if run and config.lora == run.config.lora else None
    if checkpoint and (damage := find_damage(checkpoint)):
        if not weights.folder:
            raise InputError(f"The checkpoint {checkpoint} is damaged ({damage}). Choose another step.")
        checkpoint = None
    if checkpoint:
        config = as_checkpointed(config, checkpoint)
    elif weights.folder:
        config = dataclasses.replace(config, model=str(weights.folder))
    elif weights.checkpoint:
        raise InputError(
            f"{weights.checkpoint} fits only the run's own lora. Leave lora out, or load what `offbeat export` writes."
        )
    if any(key.startswith("algorithm") for key in settings):
        Objective(config.algorithm)  # so that a slip in the user's functions shows now
    check_before_loading(config)
    policy = Policy(config, load_tokenizer(ModelSettings.of(config)))
    try:
        if checkpoint:
            policy.learner.load(checkpoint, only_weights=True)
    except BaseException:
        policy.close()
        raise
    return policy
