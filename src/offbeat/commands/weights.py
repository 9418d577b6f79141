"""Finds and loads the weights of a run: its newest, its best, or those after a given step."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offbeat.config import Config, ModelSettings, SamplerSettings, to_plain
from offbeat.config.fields import shown
from offbeat.errors import InputError
from offbeat.rewards import Scorer
from offbeat.runs import Run
from offbeat.runs.best import Best
from offbeat.runs.run import is_run

if TYPE_CHECKING:
    from offbeat.models import LanguageModel
    from offbeat.rollouts.runner import RolloutRunner

Step = int | str | None  # a number of steps, "best", or None for the newest


@dataclasses.dataclass(frozen=True)
class Weights:
    """These are a model's own weights, or a run's after `version` steps.

    A run may have them in a model `folder`, which is in the published type, in an fp32 `checkpoint`, or in both.
    """

    version: int = 0
    folder: Path | None = None
    checkpoint: Path | None = None

    @classmethod
    def of(cls, run: Run | None, step: Step = None) -> "Weights":
        if run is None:
            if step is not None:
                raise InputError("A step chooses among a run's weights, and this is a model. Leave it out.")
            return cls()
        from offbeat.runs.checkpoints import Checkpoints

        best, checkpoints = Best.of(run.path), Checkpoints(run.path)
        exact = {at: checkpoints.path(at) for at in checkpoints.steps()}
        kept = {str(at): cls(at, None, path) for at, path in exact.items()} | {"0": cls()}
        if best:
            own = checkpoints.path_of_best(best.version)
            found = cls(best.version, run.path / "best", own if own.is_dir() else exact.get(best.version))
            kept |= dict.fromkeys((str(best.version), "best"), found if best.version else cls())
        if run.status == "finished" and (run.path / "model").is_dir():
            final = cls(steps := len(run.metrics), run.path / "model", exact.get(steps))
            kept[str(final.version)] = final
            if step is None:
                return final
        if step is None:
            if (newest := checkpoints.newest_good()) is None:
                raise InputError(
                    f"{run.path} holds no weights: it has neither a finished model/ nor a good checkpoint."
                )
            return cls(newest, None, exact[newest])
        if str(step) not in kept:
            hint = " A run keeps its best only with an eval set and checkpoint.best." * (step == "best")
            names = ", ".join(sorted(kept, key=lambda name: (not name.isdigit(), len(name), name)))
            raise InputError(
                f"{run.path} has no weights for the step {shown(step)}.{hint} Choose from {names}."
            )
        return kept[str(step)]

    def load(self, config: Config, tokenizer: Any, unrounded: bool = False) -> "LanguageModel":
        """Load the weights as a run with this config computes with them. `unrounded` insists on their fp32 values."""
        from offbeat.learner.policy import PolicyModel
        from offbeat.models import hardware, load_model, saving, sources
        from offbeat.policy.starting import as_checkpointed
        from offbeat.runs.checkpoints import find_damage, read_into

        checkpoint = self.checkpoint
        if self.folder:
            name = str(self.folder)
            stored = (
                saving.stored_dtype(name) if sources.base_of(name) == name else None
            )  # an adapter is fp32
            computed = hardware.choose_dtype(config.dtype, hardware.choose_device(config.device))
            enough = stored is None or stored.itemsize == 4 or stored == computed
            if enough or checkpoint is None or find_damage(checkpoint):
                if unrounded and not enough:
                    raise InputError(
                        f"{self.folder} is in 16 bits, and no good checkpoint holds its weights in fp32. "
                        "Leave out --dtype, or restore the run's checkpoints/."
                    )
                saved = dataclasses.replace(config, model=name, lora=None)
                return load_model(ModelSettings.of(saved), tokenizer, trainable=False)
        if checkpoint is None:  # new adapters change nothing, but the quantised base under them does
            lora = (
                config.lora
                if config.lora and (config.lora.base_bits or sources.adapter_of(ModelSettings.of(config)))
                else None
            )
            return load_model(
                ModelSettings.of(dataclasses.replace(config, lora=lora)), tokenizer, trainable=False
            )
        config = as_checkpointed(config, checkpoint)
        policy = PolicyModel(load_model(ModelSettings.of(config), tokenizer))
        read_into(checkpoint, {"weights": policy.parameters})
        policy.cast()
        return policy.model


def run_and_settings(
    model_or_run: Run | str | os.PathLike[str], overrides: Mapping[str, Any]
) -> tuple[Run | None, dict[str, Any]]:
    run = (
        model_or_run if isinstance(model_or_run, Run) else Run(model_or_run) if is_run(model_or_run) else None
    )
    other_model = {"lora": None} if overrides.get("model") else {}  # which is not to be quantised
    return run, to_plain(run.config) | {"output": None} | other_model if run else {"model": model_or_run}


@contextlib.contextmanager
def runner_of(weights: Weights, config: Config, tokenizer: Any, scorer: Scorer) -> Iterator["RolloutRunner"]:
    from offbeat.inference import load_sampler
    from offbeat.rollouts.runner import RolloutRunner

    with contextlib.closing(
        load_sampler(weights.load(config, tokenizer), SamplerSettings.of(config))
    ) as engine:
        yield RolloutRunner({"policy": engine}, scorer)
