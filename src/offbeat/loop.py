"""The training loop: the same one for every method and schedule."""

import contextlib
import dataclasses
import time
from dataclasses import dataclass
from typing import Any

from offbeat.algorithms import Method
from offbeat.config import Config
from offbeat.evaluation import evaluate_sets
from offbeat.journal import Journal
from offbeat.learning import Learner
from offbeat.mel import lesson_metrics, lesson_targets
from offbeat.records import Batch, Prompt, Target
from offbeat.rollouts import BatchSource
from offbeat.schedule import steps_owed
from offbeat.seeds import derive_seed
from offbeat.solver import Solver
from offbeat.step_metrics import mel_time_share, sampler_gap, update_metrics, watched_completions


@dataclass
class Trainer:
    config: Config
    method: Method
    source: BatchSource
    solver: Solver
    learner: Learner
    eval_sets: dict[str, list[Prompt]]
    journal: Journal

    def train(self) -> None:
        for step in range(self.journal.version, self.config.steps):
            self.evaluate_if_due(step)
            started = time.perf_counter()
            self.solver.seconds.clear()

            self.sample_what_is_owed(step)
            batch = self.journal.queue.get(step)
            self.journal.progress.activity("learning")
            with self.solver.timing("learning"):
                metrics = self.learn(batch)

            seconds = {
                f"seconds/{part}": self.solver.seconds[part] for part in ("sampling", "reward", "learning")
            }
            self.journal.record_step(batch, metrics | {"seconds": time.perf_counter() - started} | seconds)
        self.evaluate_if_due(self.config.steps)

    def sample_what_is_owed(self, step: int) -> None:
        """No old weights are kept: each version samples all of its batches before it moves on."""
        config, queue = self.config, self.journal.queue
        if owed := steps_owed(step, queue.first_unsampled, config.steps, config.schedule):
            self.journal.progress.activity(f"sampling {len(owed)} batches" if len(owed) > 1 else "sampling")
            version = 0 if config.schedule.offline else step
            with self.learner.policy.as_started() if version != step else contextlib.nullcontext():
                for batch in self.source.batches(owed, version):
                    queue.put(batch)

    def learn(self, batch: Batch) -> dict[str, Any]:
        config, rollout, started = self.config, self.config.rollout, time.perf_counter()
        seed = derive_seed(config.seed, "advantages", batch.step)
        targets = self.with_old_logprobs(
            self.method.targets(batch.groups, rollout.max_tokens, rollout.temperature, seed)
        )
        lessons = lesson_targets(batch, config.mel.weight) if config.mel else []
        # At weight 0 lessons are only measured, so that the weights equal the base method's to the last bit.
        trained = lessons if config.mel and config.mel.weight else []
        untrained_logprobs = [] if trained else self.learner.logprobs(lessons)
        watched = watched_completions(batch, config)
        drift = self.learner.drift(watched) if watched else None

        update = self.learner.step(targets + trained, batch.step)

        metrics = {"step": batch.step} | batch.metrics | update_metrics(update, targets)
        metrics["staleness"] = batch.step - batch.version
        if drift:
            metrics |= {"kl": drift.kl, "entropy": drift.entropy}
        if batch.step == batch.version:
            scored = update.logprobs[: len(targets)] + (drift.logprobs if drift else [])
            metrics["sampler_gap"] = sampler_gap(targets + watched, scored)
        if config.mel:
            metrics |= lesson_metrics(batch, update.logprobs[len(targets) :] + untrained_logprobs)
            metrics["mel/time_share"] = mel_time_share(batch, targets, lessons, time.perf_counter() - started)
        return metrics

    def with_old_logprobs(self, targets: list[Target]) -> list[Target]:
        """A rollout file may come without them; the starting model then stands in for its sampler."""
        lacking = [target for target in targets if target.old_logprobs is None]
        if not lacking or not self.method.uses_old_logprobs:
            return targets
        with self.learner.policy.as_started():
            found = iter(self.learner.logprobs(lacking))
        return [t if t.old_logprobs else dataclasses.replace(t, old_logprobs=next(found)) for t in targets]

    def evaluate_if_due(self, version: int) -> None:
        every = self.config.eval.every
        due = version in (0, self.config.steps) or (every and version % every == 0)
        if due and self.eval_sets and version != self.journal.last_evaluated:
            self.journal.progress.activity("evaluating")
            self.journal.record_eval(evaluate_sets(self.eval_sets, self.solver, self.config, version))
