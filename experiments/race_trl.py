"""Gives TRL's GRPOTrainer the race of race.py, on a recipe of one turn, with the same prompts, sizes and reward.

    python -m experiments.race_trl quickstart 0.8 runs/race-trl --ways num_iterations=1 num_iterations=4

A way is one or more of TRL's arguments, with spaces between them. Our engine scores its weights after every update,
outside its seconds, so that both sides are scored alike. Runs that have finished are not repeated.
"""

import gc
import json
import tempfile
from pathlib import Path
from typing import Any

import trl

import offbeat
from benchmarks.speed.case import Case
from benchmarks.speed.peer import Timer, arguments, dataset
from experiments.race import accuracy, parse, races
from offbeat.config import Config, load_config
from offbeat.inputs.reading import open_inputs
from offbeat.records import Trajectory


class Until(Timer):
    def __init__(self, config: Config, target: float) -> None:
        super().__init__()
        self.config, self.target = config, target

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        super().on_step_end()
        with tempfile.TemporaryDirectory() as folder:
            for part in ("model", "processing_class"):
                given[part].save_pretrained(f"{folder}/model")
            same = {key: getattr(self.config, key) for key in ("data", "reward", "rollout", "eval", "seed")}
            scores = offbeat.evaluate(f"{folder}/model", output=f"{folder}/answers", **same)
        self.steps[-1]["accuracy"] = accuracy(scores)
        control.should_training_stop |= accuracy(scores) >= self.target


def race(config: Config, options: dict[str, Any], target: float) -> list[dict[str, float]]:
    until, method = Until(config, target), config.algorithm
    options = {"epsilon": method.eps_low, "epsilon_high": method.eps_high, "seed": config.seed} | options
    with tempfile.TemporaryDirectory() as folder, open_inputs(config) as inputs:
        problems = [prompt.problem for prompt in inputs.train]

        def reward(completions: list[Any], index: list[int], **_: Any) -> list[Any]:
            answers = zip(index, completions, strict=True)
            attempts = [Trajectory(problems[i], turns[-1]["content"]) for i, turns in answers]
            return [score.reward for score in inputs.scorer.score(attempts)[0]]

        trl.GRPOTrainer(
            config.model,
            reward_funcs=reward,
            args=arguments(Case(options=options), config, folder),
            train_dataset=dataset(config, problems),
            callbacks=[until],
        ).train()
    return until.steps


if __name__ == "__main__":
    for asked, seed, way, path in races(__doc__):
        if not (file := Path(f"{path}.json")).exists():
            config = load_config(asked.config, parse(asked.all), {"seed": seed})
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(race(config, parse(way), asked.target)))
            gc.collect()
        steps = json.loads(file.read_text())
        on_the_way = " ".join(f"{step['accuracy']:.0%}" for step in steps)
        seconds = sum(step["seconds"] for step in steps)
        print(f"{path.name}: {len(steps)} updates and {seconds:.0f} s; on the way: {on_the_way}", flush=True)
