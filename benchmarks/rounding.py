"""How much of a run's update survives the cast to bf16, and what the cast costs.

python benchmarks/rounding.py RUN      # a finished run without LoRA, such as the demo's
"""

import copy
import statistics
import sys
import time

import torch
import transformers

import offbeat
from offbeat.config import ModelSettings, load_config
from offbeat.learner.policy import PolicyModel
from offbeat.models import load_model
from offbeat.models.precision import dither
from offbeat.runs.checkpoints import Checkpoints

torch.set_grad_enabled(False)
run = offbeat.Run(sys.argv[1])
rows = list(run.rollouts(run.metrics[-1]["step"]))
untrained = transformers.AutoModelForCausalLM.from_pretrained(run.config.model, dtype=torch.float32)
model = copy.deepcopy(untrained)
Checkpoints(run.path).load(len(run.metrics), {"weights": dict(model.named_parameters())})
trained = {name: weight.clone() for name, weight in model.named_parameters()}
CASTS = {
    "the untrained model": lambda _, name: untrained.get_parameter(name),
    "the nearest bf16 weights": lambda weight, _: weight.bfloat16(),
    "dithered bf16 weights": dither,
}


def distributions() -> torch.Tensor:
    """At every position of the last step's completions, in fp32 arithmetic."""
    logits = [
        model(torch.tensor([row["prompt_ids"] + row["token_ids"]])).logits[0, len(row["prompt_ids"]) - 1 : -1]
        for row in rows
    ]
    return torch.cat(logits).double().log_softmax(-1)


exact = distributions()
for label, cast in CASTS.items():
    for name, weight in model.named_parameters():
        weight.copy_(cast(trained[name], name))
    print(f"KL of {label}: {(exact.exp() * (exact - distributions())).sum(-1).mean():.5f}")

config = load_config(run.config, {"dtype": "bfloat16"})
policy, times = PolicyModel(load_model(ModelSettings.of(config), None)), []
for _ in range(9):
    started = time.perf_counter()
    policy.cast()
    times.append(time.perf_counter() - started)
cast_seconds, step = statistics.median(times), statistics.fmean(row["seconds"] for row in run.metrics)
print(
    f"The cast takes {cast_seconds:.3f} s, {cast_seconds / step:.1%} of this run's mean step of {step:.2f} s."
)
