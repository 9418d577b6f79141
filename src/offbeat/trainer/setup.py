"""Does all that `train`, `resume` and `check` share before any weights load, with the cheapest checks first."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from offbeat.config import Config
from offbeat.config.api import refuse_api
from offbeat.config.fields import suggest
from offbeat.config.loading import dump_config
from offbeat.errors import InputError, require
from offbeat.evals.statistics import pass_sizes
from offbeat.inputs.reading import Inputs, open_inputs
from offbeat.runs.stored_config import stored_form

if TYPE_CHECKING:  # this loads torch, which takes seconds
    from offbeat.methods import Method


@dataclass(frozen=True)
class Setup:
    config: Config
    inputs: Inputs
    method: "Method"


@contextlib.contextmanager
def set_up(config: Config) -> Iterator[Setup]:
    check_settings(config)
    with contextlib.ExitStack() as held:
        with without_collecting():
            inputs = held.enter_context(open_inputs(config))
        from offbeat import methods
        from offbeat.policy.starting import check_before_loading

        _check_best(inputs.config, inputs)
        check_before_loading(inputs.config)
        yield Setup(inputs.config, inputs, methods.build(inputs))


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which would go over every row and module again and again as more are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def check_settings(config: Config) -> None:
    """Refuse what is wrong whatever the model and the data hold."""
    refuse_api(config.api)
    for name, one in config.data.mix.items():
        if one.source is None:
            raise InputError(f"data.mix.{name} has no source. Add data.mix.{name}.source=FILE.")
    if not (config.data.sources or config.data.rollouts or config.makes_own_problems):
        raise InputError(
            "Nothing to train on. Add data.train=FILE, or data.train=arithmetic to try things out."
        )
    if config.algorithm.advantage == "none" and not config.teacher:
        raise InputError(
            f"{config.algorithm.name} has no advantage but a teacher's. Add teacher=MODEL_OR_RUN."
        )
    if config.algorithm.is_supervised and config.teacher:
        raise InputError(
            "A teacher scores what the model samples, and sft samples nothing. Set teacher=null."
        )
    built_in = isinstance(config.algorithm.advantage, str) and ":" not in config.algorithm.advantage
    if (
        config.rollout.group_size == 1
        and built_in
        and not (config.data.rollouts or config.algorithm.is_supervised or config.teacher)
    ):
        raise InputError(
            "rollout.group_size is 1, so each reward would be its own baseline and every advantage 0. Use 2 or more."
        )
    check_installed(config)
    dump_config(config, stored_form(config))


def check_installed(config: Config) -> None:
    needs: list[tuple[str, str, str]] = [
        (f"log.trackers names {x}, which", x, x) for x in config.log.trackers
    ]
    if config.cluster:
        needs.append(("cluster needs Ray, which", "ray", "cluster"))
    elif config.rollout.engine == "vllm":  # on a cluster, only the samplers' machines need it
        needs.append(("rollout.engine is vllm, which", "vllm", "vllm"))
    if config.lora and config.lora.base_bits:
        needs.append(("lora.base_bits needs bitsandbytes, which", "bitsandbytes", "bitsandbytes"))
    if config.optim.name == "adamw-8bit":
        needs.append(("optim.name=adamw-8bit needs bitsandbytes, which", "bitsandbytes", "bitsandbytes"))
    for need in needs:
        require(*need)


def _check_best(config: Config, inputs: Inputs) -> None:
    """Refuse a `checkpoint.best` that no evaluation will log. Names that the user chose are checked at the first."""
    key = config.checkpoint.best
    if not inputs.eval and (config.eval.patience or key not in (None, "auto")):
        asking = "eval.patience" if config.eval.patience else "checkpoint.best"
        raise InputError(f"{asking} needs an eval set. Add data.holdout=0.1, or data.eval=FILE.")
    if key is None or key == "auto":
        return
    count = config.eval.samples
    scores = [
        "accuracy",
        "reward",
        *["loss"] * (config.algorithm.is_supervised and not inputs.recorded),
        *[f"avg@{count}", *(f"pass@{k}" for k in pass_sizes(count))] * (count > 1),
    ]
    keys = [f"eval/{name}/{score}" for name in inputs.eval for score in scores]
    named = tuple(f"eval/{name}/{section}/" for name in inputs.eval for section in ("reward", "source"))
    if key.removesuffix("_low").removesuffix("_high") not in keys and not key.startswith(named):
        raise InputError(
            f"checkpoint.best is {key}, which is not a score of an evaluation. {suggest(key, keys)}"
        )
