"""The training loop: the same one for every method and schedule."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

from offbeat.algorithms import Method
from offbeat.config import Config
from offbeat.evals.evaluation import evaluate_sets
from offbeat.records import Batch, Prompt, TrainSample
from offbeat.rollouts import BatchSource
from offbeat.rollouts.mel import lesson_metrics, lesson_targets
from offbeat.rollouts.runner import Solver
from offbeat.seeds import derive_seed
from offbeat.trainer.journal import Journal
from offbeat.trainer.metrics import (
    drift_metrics,
    mel_time_share,
    sampler_gap,
    update_metrics,
    watched_completions,
)
from offbeat.trainer.schedule import steps_to_sample
from offbeat.trainer.workers import Workers


@dataclass
class Trainer:
    config: Config
    method: Method
    source: BatchSource
    solver: Solver
    workers: Workers
    eval_sets: dict[str, list[Prompt]]
    journal: Journal

    def train(self) -> None:
        queue = self.journal.queue
        self.workers.learner.restored()
        first_unassigned = queue.first_unsampled
        for step in range(self.journal.version, self.config.steps):
            self.evaluate_if_due(step)
            started = time.perf_counter()

            # No old weights are kept: each version is given all of its batches before the learner moves on.
            if owed := steps_to_sample(step, first_unassigned, self.config.steps, self.config.schedule):
                self.sample(owed, step)
                first_unassigned = owed.stop
            if step >= queue.first_unsampled:
                self.workers.wait()
            batch = queue.get(step)
            self.journal.progress.activity("learning")
            with self.solver.timing("learning"):
                metrics = self.learn(batch)

            metrics["seconds"] = time.perf_counter() - started
            for part in ("sampling", "reward", "learning"):
                metrics[f"seconds/{part}"] = self.solver.seconds.pop(part, 0.0)
            self.journal.record_step(batch, metrics)
        self.evaluate_if_due(self.config.steps)

    def sample(self, owed: range, step: int) -> None:
        version = 0 if self.config.schedule.offline else step

        def fill_queue() -> None:
            for batch in self.source.batches(owed, version):
                self.journal.queue.put(batch)

        self.journal.progress.activity(f"sampling {len(owed)} batches" if len(owed) > 1 else "sampling")
        with self.workers.sampling_with(version, step):
            if step in owed:
                fill_queue()
            else:
                self.workers.meanwhile(fill_queue)

    def learn(self, batch: Batch) -> dict[str, Any]:
        config, rollout, learner = self.config, self.config.rollout, self.workers.learner
        started = time.perf_counter()
        seed = derive_seed(config.seed, "advantages", batch.step)
        targets = self.with_old_logprobs(
            self.method.targets(batch.groups, rollout.max_tokens, rollout.temperature, seed)
        )
        lessons = lesson_targets(batch, config.mel.weight) if config.mel else []
        # At weight 0 lessons are only measured, so that the weights equal the base method's to the last bit.
        trained = lessons if config.mel and config.mel.weight else []
        untrained_logprobs = [] if trained else learner.logprobs(lessons)
        watched = watched_completions(batch, config)
        drift = learner.drift(watched)

        update = learner.step(targets + trained, batch.step)

        metrics = {"step": batch.step} | batch.metrics | update_metrics(update, targets)
        metrics["staleness"] = batch.step - batch.version
        metrics |= drift_metrics(drift)
        if batch.step == batch.version:
            scored = update.logprobs[: len(targets)] + [measured.logprobs for measured in drift]
            metrics["sampler_gap"] = sampler_gap(targets + watched, scored)
        if config.mel:
            metrics |= lesson_metrics(batch, update.logprobs[len(targets) :] + untrained_logprobs)
            metrics["mel/time_share"] = mel_time_share(batch, targets, lessons, time.perf_counter() - started)
        return metrics

    def with_old_logprobs(self, targets: list[TrainSample]) -> list[TrainSample]:
        """A rollout file may come without them; the starting model then stands in for its sampler."""
        lacking = [target for target in targets if target.old_logprobs is None]
        if not lacking or not self.method.uses_old_logprobs:
            return targets
        found = iter(self.workers.learner.logprobs(lacking, as_started=True))
        return [t if t.old_logprobs else dataclasses.replace(t, old_logprobs=next(found)) for t in targets]

    def evaluate_if_due(self, version: int) -> None:
        every = self.config.eval.every
        due = version in (0, self.config.steps) or (every and version % every == 0)
        if due and self.eval_sets and version != self.journal.last_evaluated:
            self.journal.progress.activity("evaluating")
            with self.workers.sampling_with(version, version):
                evaluation = evaluate_sets(self.eval_sets, self.solver.untimed(), self.config, version)
            self.journal.record_eval(evaluation)
