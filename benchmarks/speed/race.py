"""The race to the quickstart's accuracy. One judge scores both sides, and its time counts for neither."""

from collections.abc import Mapping

import torch
from offbeat.evals.evaluation import evaluate_sets
from offbeat.inference.self_check import choose_path

from benchmarks.speed.case import Case
from offbeat.cli.demo import QUICKSTART
from offbeat.config import load_config
from offbeat.inference import make_sampler
from offbeat.models import load_model
from offbeat.rewards import Scorer
from offbeat.rollouts.runner import Solver
from offbeat.trainer.inputs import read_inputs

EVERY = 4  # steps


class Judge:
    def __init__(self, case: Case) -> None:
        self.case, self.config = case, load_config(QUICKSTART)
        scorer = Scorer(self.config.reward)
        self.inputs = read_inputs(self.config, scorer, for_training=False)
        self.policy = load_model(self.config, self.inputs.tokenizer)
        choose_path(self.policy, self.config)
        self.solver = Solver(make_sampler(self.policy, self.config), self.inputs.tokenizer, scorer)
        self.accuracies: list[float] = []
        self.reached = False

    @torch.no_grad()
    def is_over(self, steps: int, seconds: float, weights: Mapping[str, torch.Tensor]) -> bool:
        if steps % EVERY:
            return False
        for name, parameter in self.policy.parameters.items():
            parameter.copy_(weights[name])
        self.policy.cast()
        metrics = evaluate_sets(self.inputs.eval, self.solver, self.config, steps).metrics
        self.accuracies.append(metrics["eval/arithmetic/accuracy"])
        self.reached = self.accuracies[-1] >= (self.case.target_accuracy or 0)
        next_chance = seconds * (steps + EVERY) / steps
        return self.reached or next_chance > (self.case.give_up_after or next_chance)
