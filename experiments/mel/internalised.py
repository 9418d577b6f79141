"""The NLL of a run's kept and rejected lessons, before and after it: `python experiments/mel/internalised.py RUN`.

`mel/nll` is measured on each step's new lessons, so it also moves with what the model writes. This holds them fixed.
"""

import dataclasses
import statistics
import sys
from typing import Any

import offbeat
from offbeat.config import LearnerSettings, ModelSettings
from offbeat.data import encode_prompt
from offbeat.learner import LocalLearner
from offbeat.methods.mel import load_prompts
from offbeat.models import load_model, load_tokenizer
from offbeat.records import Problem
from offbeat.samples import TrainSample


def as_target(lesson: dict[str, Any], tokenizer: Any, config: offbeat.Config) -> TrainSample:
    analysis = load_prompts(None).for_analysis(Problem(lesson["prompt"]), lesson["wrong"], lesson["right"])
    written = tokenizer.encode(lesson["lesson"], add_special_tokens=False)
    return TrainSample(encode_prompt(analysis, tokenizer, config.data), written)


if __name__ == "__main__":
    run = offbeat.Run(sys.argv[1])
    tokenizer = load_tokenizer(ModelSettings.of(run.config))
    for when, model in (("before", run.config.model), ("after", str(run.path / "model"))):
        config = dataclasses.replace(run.config, model=model)
        learner = LocalLearner(load_model(ModelSettings.of(config), tokenizer), LearnerSettings())
        learner.tune()
        for verdict in ("kept", "failed_replay"):
            targets = [as_target(x, tokenizer, config) for x in run.lessons() if x["verdict"] == verdict]
            nll = statistics.fmean(-statistics.fmean(values) for values in learner.logprobs(targets))
            print(f"{when}: {len(targets)} lessons {verdict}, NLL {nll:.2f}")
