"""Finds and loads the weights of a run: its newest, its best, or those after a given step."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offbeat.config import Config
from offbeat.config.fields import shown
from offbeat.errors import InputError
from offbeat.runs import Run
from offbeat.runs.best import Best

if TYPE_CHECKING:
    from offbeat.models import LanguageModel

Step = int | str | None  # a number of steps, "best", or None for the newest


def as_checkpointed(config: Config, run: Run, step: int | None) -> Config:
    """Return the config that builds exactly the adapters that a run's checkpoint holds."""
    from offbeat.models import adapters, loading, sources
    from offbeat.runs.checkpoints import Checkpoints, stored_shapes

    if step is None or not config.lora or sources.adapter_of(config):
        return config
    weights = stored_shapes(Checkpoints(run.path).path(step), "weights")
    targets = adapters.held_targets(loading.skeleton(config), config.lora, weights)
    return dataclasses.replace(config, lora=dataclasses.replace(config.lora, targets=targets))


@dataclasses.dataclass(frozen=True)
class Weights:
    """These are a model's own weights, those in a folder of a run, or those in one of its checkpoints."""

    run: Run | None = None
    version: int = 0
    folder: Path | None = None

    @classmethod
    def of(cls, run: Run | None, step: Step = None) -> "Weights":
        if run is None:
            if step is not None:
                raise InputError("A step chooses among a run's weights, and this is a model. Leave it out.")
            return cls()
        from offbeat.runs.checkpoints import Checkpoints

        best, checkpoints = Best.of(run.path), Checkpoints(run.path)
        kept: dict[str, Weights] = {str(at): cls(run, at) for at in checkpoints.steps()} | {"0": cls()}
        if best:
            kept |= dict.fromkeys((str(best.version), "best"), cls(run, best.version, run.path / "best"))
        if run.status == "finished" and (run.path / "model").is_dir():
            final = cls(run, len(run.metrics), run.path / "model")
            kept[str(final.version)] = final
            if step is None:
                return final
        if step is None:
            if (newest := checkpoints.newest_good()) is None:
                raise InputError(
                    f"{run.path} holds no weights: it has neither a finished model/ nor a good checkpoint."
                )
            return cls(run, newest)
        if str(step) not in kept:
            hint = " A run keeps its best only under checkpoint.best." * (step == "best")
            names = ", ".join(sorted(kept, key=lambda name: (not name.isdigit(), len(name), name)))
            raise InputError(
                f"{run.path} has no weights for the step {shown(step)}.{hint} Choose from {names}."
            )
        return kept[str(step)]

    def load(self, config: Config, tokenizer: Any) -> "LanguageModel":
        from offbeat.learner.policy import Policy
        from offbeat.models import load_model
        from offbeat.runs.checkpoints import Checkpoints

        if self.run is None or self.folder:
            name = str(self.folder) if self.folder else config.model
            return load_model(dataclasses.replace(config, model=name, lora=None), tokenizer, trainable=False)
        config = as_checkpointed(config, self.run, self.version)
        policy = Policy(load_model(config, tokenizer), config)
        Checkpoints(self.run.path).load(self.version, {"weights": policy.parameters})
        policy.cast()
        return policy.model
