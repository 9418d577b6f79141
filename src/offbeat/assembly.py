"""Load the models and wire the parts together."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from offbeat.algorithms import Method
from offbeat.config import Config
from offbeat.errors import InputError
from offbeat.inputs import Inputs
from offbeat.journal import Journal
from offbeat.learning import Learner
from offbeat.loop import Trainer
from offbeat.mel import Student, load_prompts
from offbeat.models import Policy, load_policy, load_tokenizer
from offbeat.progress import Progress
from offbeat.rewards import Scorer
from offbeat.rollouts import BatchSource
from offbeat.rollouts.recorded import RecordedBatches
from offbeat.rollouts.sampled import SampledBatches
from offbeat.runs import Run
from offbeat.sampling import make_sampler
from offbeat.solver import Solver
from offbeat.stopping import Stop

log = logging.getLogger("offbeat")


def make_solver(policy: Policy, config: Config, scorer: Scorer, progress: Progress, stop: Stop) -> Solver:
    def on_tokens(count: int) -> None:
        stop.check()
        progress.tokens(count)

    return Solver(make_sampler(policy, config, on_tokens), policy.tokenizer, scorer)


class Assembly:
    """A run's parts, made before its folder is touched, so that a failure here leaves nothing behind."""

    def __init__(self, config: Config, inputs: Inputs, scorer: Scorer, progress: Progress) -> None:
        self.config, self.inputs, self.scorer, self.progress = config, inputs, scorer, progress
        self.stop = Stop()
        self.method = Method(config.algorithm)
        recorded = self._recorded() if inputs.recorded else None
        if config.mel:
            load_prompts(config.mel.prompts)

        if config.lora and Path(str(config.model), "adapter_config.json").is_file():
            raise InputError(
                "model is an adapter, and lora cannot stack on it. Use `offbeat export` to merge it first."
            )

        self.policy = load_policy(config, inputs.tokenizer)
        if config.log.kl_share or config.algorithm.kl_coef or config.schedule.offline:
            self.policy.remember_start()
        self.solver = make_solver(self.policy, config, scorer, progress, self.stop)
        self.source: BatchSource = recorded or SampledBatches(
            config, inputs.train, self.solver, self._student()
        )
        self.learner = Learner(self.policy, self.method, config, self.stop.check)

    def _recorded(self) -> RecordedBatches:
        recorded = RecordedBatches(
            self.config, self.inputs.recorded, self.inputs.tokenizer, self.inputs.architecture
        )
        if recorded.lacks_logprobs and self.method.uses_old_logprobs:
            log.warning(
                "%s needs old log-probs and %s has none, so they are taken from the starting model.",
                self.config.algorithm.name,
                self.config.data.rollouts,
            )
        return recorded

    def _student(self) -> Student | None:
        mel = self.config.mel
        if mel is None or mel.analyst is None:
            return Student(self.config, self.policy, self.solver) if mel else None
        config = dataclasses.replace(self.config, model=mel.analyst, lora=None)
        analyst = load_policy(config, load_tokenizer(config), trainable=False)
        solver = make_solver(analyst, config, self.scorer, self.progress, self.stop)
        solver.seconds = self.solver.seconds
        return Student(self.config, self.policy, self.solver, (analyst, solver))

    def hardware(self) -> dict[str, Any]:
        device = self.policy.device
        return {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "cpu_kernels": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "dtype": str(self.policy.dtype).removeprefix("torch."),
            "path": "tuned" if self.policy.tuned else "plain",
        }

    def train(self, run: Run, checkpoint: int | None) -> None:
        with self.stop.on_signals():
            journal = Journal(run, self.config, self.learner, self.progress, checkpoint)
            with journal.keeping():
                Trainer(
                    self.config,
                    self.method,
                    self.source,
                    self.solver,
                    self.learner,
                    self.inputs.eval,
                    journal,
                ).train()
