"""Times 32 episodes whose tool takes its time, and counts the tokens that the engine computes for them."""

import dataclasses
import itertools
import random
import time
from typing import Any

from benchmarks.speed.case import GROUP, Case, Result, serve
from offbeat.config import ModelSettings, SamplerSettings, load_config
from offbeat.envs.runner import RolloutRunner
from offbeat.inference import load_sampler
from offbeat.inputs.reading import open_inputs
from offbeat.methods import PolicyGradient
from offbeat.models import load_model
from offbeat.records import Batch

TURN_TOKENS = 32
LONGEST_SLEEP = 2.0


class Sleeper:
    """A game stands in for the tool, since it answers every turn whatever the model writes."""

    sleeps: list[list[float]]  # for each episode that is still to start, one for each turn

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.own = self.sleeps.pop()
        return f"Tell me a long story about the number {seed % 1000}.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        time.sleep(self.own[0])
        self.own = self.own[1:]
        return "Go on, and add another character.", 0.0, not self.own, False, {}


def measure(case: Case) -> Result:
    limits = {"turn_tokens": TURN_TOKENS, "max_tokens": 1024, "tool_threads": 32}
    config = load_config({"model": case.model, "dtype": case.dtype, "gym": Sleeper, "rollout": limits})
    with open_inputs(config) as inputs:
        engine: Any = load_sampler(
            load_model(ModelSettings.of(config), inputs.renderer.tokenizer, trainable=False),
            SamplerSettings.of(config),
        )
        forward, computed = engine.runner.forward, []
        engine.runner.forward = lambda step, *rest: computed.append(len(step.ids)) or forward(step, *rest)

        def play(sleeps: list[list[float]]) -> tuple[float, Batch]:
            sizes = {"prompts": max(len(sleeps) // GROUP, 1), "group_size": min(len(sleeps), GROUP)}
            method = PolicyGradient(
                dataclasses.replace(inputs, config=load_config(config, {"rollout": sizes}))
            )
            Sleeper.sleeps, batches, started = list(sleeps), [], time.perf_counter()
            engine.scheduler.forget_cache()
            RolloutRunner({"policy": engine}, inputs.scorer).run(method.fill(range(1), 0, {}, batches.append))
            return time.perf_counter() - started, batches[0]

        [done] = play([[0.0] * 8])[1].groups[0].trajectories  # which also packs the weights
        last_drawn = max(itertools.compress(itertools.count(), done.first.loss_mask))
        result = {"computed": sum(computed), "exist": len(done.first.prompt_ids) + last_drawn}
        draws = random.Random(0)
        sleeps = [[draws.uniform(0, LONGEST_SLEEP) for _ in range(4)] for _ in range(32)]
        cases = {"compute": [[0.0] * 4] * 32, "slowest": [max(sleeps, key=sum)], "together": sleeps}
        return (
            result | {name: play(one)[0] for name, one in cases.items()} | {"asleep": max(map(sum, sleeps))}
        )


if __name__ == "__main__":
    serve(measure)
