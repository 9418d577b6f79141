"""Start the workers and wire the parts together."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from offbeat.algorithms import Method
from offbeat.config import Config, load_config
from offbeat.console.progress import Progress
from offbeat.console.signals import Stop
from offbeat.errors import InputError, LearnerLost, RunError
from offbeat.models import base_of, context_length, load_architecture, load_tokenizer
from offbeat.models.hardware import choose_device
from offbeat.rewards import Scorer
from offbeat.rollouts import BatchSource
from offbeat.rollouts.mel import Student, load_prompts
from offbeat.rollouts.recorded import RecordedBatches
from offbeat.rollouts.runner import Solver
from offbeat.rollouts.sampled import SampledBatches
from offbeat.runs import Run
from offbeat.runs.checkpoints import Checkpoints
from offbeat.trainer.inputs import Inputs
from offbeat.trainer.journal import Journal
from offbeat.trainer.loop import Trainer
from offbeat.trainer.workers import OneProcess, Workers, analyst_config

log = logging.getLogger("offbeat")

_RESTARTS = 3  # from one and the same checkpoint


class Assembly:
    """A run's parts, made before its folder is touched, so that a failure here leaves nothing behind.

    Making it loads no weights, and entering it does.
    """

    def __init__(self, config: Config, inputs: Inputs, scorer: Scorer, progress: Progress) -> None:
        self.config, self.inputs, self.scorer, self.progress = config, inputs, scorer, progress
        self.stop = Stop()
        self.method = Method(config.algorithm)
        self.recorded = self._recorded() if inputs.recorded else None
        self.mel_prompts = load_prompts(config.mel.prompts) if config.mel else None
        own = analyst_config(config)
        self.analyst = own and (load_tokenizer(own), context_length(load_architecture(own)))
        if config.cluster is None or config.cluster.address == "local":
            choose_device(config.device)
        else:
            from offbeat.distributed.session import _check_reachable

            _check_reachable(config.cluster.address)
        model = str(Path(str(config.model)).expanduser())
        if config.lora and base_of(model) != model:
            raise InputError(
                "model is an adapter, and lora cannot stack on it. Use `offbeat export` to merge it first."
            )
        self._running = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.workers = self._start_workers(self.config)
        return self

    def __exit__(self, *error: Any) -> None:
        self._running.close()

    def _start_workers(self, config: Config) -> Workers:
        parts = config, self.inputs.tokenizer, self.method, self._on_tokens, self.stop.check
        if config.cluster is None:
            return OneProcess(*parts)
        from offbeat.distributed import start_cluster

        self.progress.say("Starting the cluster's workers.")
        return self._running.enter_context(start_cluster(*parts))

    def _on_tokens(self, count: int) -> None:
        self.stop.check()
        self.progress.tokens(count)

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

    def _student(self, solver: Solver) -> Student | None:
        if self.mel_prompts is None:
            return None
        analyst = solver
        if self.workers.analyst and self.analyst:
            tokenizer, context = self.analyst
            analyst = replace(solver, sampler=self.workers.analyst, tokenizer=tokenizer, context=context)
        return Student(self.config, self.mel_prompts, solver, analyst)

    def _train_once(self, run: Run, checkpoint: int | None) -> None:
        config, inputs, workers = self.config, self.inputs, self.workers
        context = context_length(inputs.architecture)
        solver = Solver(workers.sampler, inputs.tokenizer, self.scorer, context, workers.in_foreground)
        source: BatchSource = self.recorded or SampledBatches(
            config, inputs.train, solver, self._student(solver)
        )
        with self.stop.on_signals():
            journal = Journal(run, config, workers, self.progress, checkpoint)
            with journal.keeping():
                Trainer(config, self.method, source, solver, workers, inputs.eval, journal).train()

    def train(self, run: Run, checkpoint: int | None) -> None:
        """A cluster that loses a learner has lost part of the weights, so it goes back to a checkpoint."""
        config, restarts = self.config, []
        while True:
            try:
                return self._train_once(run, checkpoint)
            except LearnerLost as lost:
                self._running.close()
                checkpoint = Checkpoints(run.path).newest_good()
                restarts.append(checkpoint)
                where = f"from step {checkpoint or 0}"
                if restarts.count(checkpoint) > _RESTARTS or self.stop.requested:
                    raise RunError(f"{lost} `offbeat resume {run.path}` tries again {where}.") from lost
                log.warning("%s Resuming %s.", lost, where)
                if lost.micro_batch_tokens:
                    config = load_config(config, {"optim.micro_batch_tokens": lost.micro_batch_tokens})
            self.workers = self._start_workers(config)
