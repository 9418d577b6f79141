"""Answers a user's own prompts with a model or a run, as `offbeat.generate`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from offbeat.chat.prompt_template import template_fields
from offbeat.commands.weights import Step, choose_weights, runner_of
from offbeat.config import load_config
from offbeat.config.schema import EPISODE_KEYS, Rollout
from offbeat.envs import Sampling
from offbeat.errors import InputError
from offbeat.inputs.reading import open_inputs
from offbeat.seeds import derive_seed


def _unscored(completions: list[Any]) -> list[None]:
    return [None] * len(completions)


def generate(
    model_or_run: Any, prompts: Any, functions: Mapping[str, Any], settings: dict[str, Any], step: Step
) -> list[str]:
    """`functions` are the run's Python objects. In `settings`, a key of `rollout` needs no section."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise InputError(
            "prompts must be a list of texts, of conversations or of rows. Put a single one in a list."
        )
    _, base, weights = choose_weights(model_or_run, settings, step)
    greedy = not (
        settings.get("temperature")
        or settings.get("rollout.temperature")
        or "temperature" in settings.get("rollout", ())
    )
    short = {field.name for field in dataclasses.fields(Rollout)}
    given = {
        f"rollout.{key}" if key in short else key: value
        for key, value in settings.items()
        if (key, value) != ("temperature", 0)
    }
    config = load_config(base, {key: functions[key] for key in EPISODE_KEYS if key in functions}, given)
    prompts = list(prompts)
    rows = [
        dict(one)
        if isinstance(one, Mapping)
        else {_column(config.data.template, config.data.prompt_key): one}
        for one in prompts
    ]
    if not rows:
        return []
    data = dataclasses.replace(
        config.data, train=None, mix={}, holdout=0, eval={"prompts": rows}, answer_key=None
    )
    as_trained = dataclasses.replace(config, data=data)
    config = load_config(as_trained, {"reward": _unscored, "eval": {"limit": None, "max_tokens": None}})
    with open_inputs(config, for_training=False, posed_as=as_trained) as inputs:
        if len(encoded := inputs.eval["prompts"]) < len(rows):
            raise InputError("A prompt is empty or too long for the model. Shorten it, or lower max_tokens.")
        sampling = Sampling.of(inputs.config, **{"temperature": 0.0} if greedy else {})
        episodes = [
            inputs.envs.rollout(prompt, [derive_seed(config.seed, "generate", index)], sampling, 0, True)
            for index, prompt in enumerate(encoded)
        ]

        def together() -> Any:
            return (yield episodes)

        with runner_of(weights, config, inputs.renderer.tokenizer, inputs.scorer) as runner:
            return [group.trajectories[0].text for group, _ in runner.run(together())]


def _column(template: str | None, prompt_key: str | None) -> str:
    """Name the column in which a bare prompt goes."""
    fields = set(template_fields(template or "{prompt}"))
    if len(fields) > 1:
        raise InputError(
            f"The template takes {', '.join(sorted(fields))}, so each prompt must be a dict of those. "
            "To leave the template out, pass data={'template': None}."
        )
    return fields.pop() if fields - {"prompt"} else prompt_key or "prompt"
