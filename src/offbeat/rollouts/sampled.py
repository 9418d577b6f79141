"""Batches from the sampler. All the steps that a version owes decode together: staleness buys batch size."""

import dataclasses
import random
import time
from collections.abc import Iterator

from offbeat.config import Config
from offbeat.records import Batch, Group, Prompt, Request
from offbeat.rollouts.mel import Student
from offbeat.rollouts.metrics import rollout_metrics
from offbeat.rollouts.runner import Solver
from offbeat.seeds import derive_seed
from offbeat.trainer.schedule import problems_for

_WAVE = 8192  # completions held in memory at once


class SampledBatches:
    def __init__(
        self, config: Config, prompts: list[Prompt], solver: Solver, student: Student | None = None
    ) -> None:
        self.config, self.prompts, self.solver, self.student = config, prompts, solver, student

    def batches(self, steps: range, version: int) -> Iterator[Batch]:
        size = max(_WAVE // (self.config.rollout.prompts * self.config.rollout.group_size), 1)
        for start in range(0, len(steps), size):
            wave, started = steps[start : start + size], time.perf_counter()
            batches = self._wave(wave, version)
            sampled = time.perf_counter()
            lessons = self.student.study(batches) if self.student else {}
            seconds, mel_seconds = (
                (sampled - started) / len(wave),
                (time.perf_counter() - sampled) / len(wave),
            )
            for batch in batches:
                yield dataclasses.replace(
                    batch, lessons=lessons.get(batch.step, []), seconds=seconds, mel_seconds=mel_seconds
                )

    def _wave(self, steps: range, version: int) -> list[Batch]:
        per_step, seed = self.config.rollout.prompts, self.config.seed
        first = self._draw({step: problems_for(step, per_step, len(self.prompts), seed) for step in steps}, 0)
        groups = {step: list(first[step][0]) for step in steps}
        seen = {step: list(first[step][0]) for step in steps}
        # DAPO: a group with equal rewards gives its place to a fresh prompt. Metrics still cover both.
        for attempt in range(1, self.config.algorithm.refill_tries + 1):
            flat = {
                step: [i for i, group in enumerate(groups[step]) if not group.has_signal] for step in steps
            }
            fresh = {step: self._fresh(step, attempt, len(flat[step])) for step in steps if flat[step]}
            for step, (drawn, _) in self._draw(fresh, attempt).items():
                seen[step] += drawn
                for place, group in zip(flat[step], drawn, strict=True):
                    groups[step][place] = group
        return [
            Batch(step, version, groups[step], metrics=first[step][1] | rollout_metrics(seen[step]))
            for step in steps
        ]

    def _fresh(self, step: int, attempt: int, count: int) -> list[int]:
        # Drawn apart from the epoch's order, so that later steps get the same prompts whatever happens here.
        draws = random.Random(derive_seed(self.config.seed, "refill", step, attempt))
        return [draws.randrange(len(self.prompts)) for _ in range(count)]

    def _draw(
        self, wanted: dict[int, list[int]], attempt: int
    ) -> dict[int, tuple[list[Group], dict[str, float]]]:
        """Sample every step's problems in one go, then score step by step."""
        rollout, seed = self.config.rollout, self.config.seed
        requests = [
            Request(
                self.prompts[problem].ids,
                [derive_seed(seed, "rollout", step, attempt, place, i) for i in range(rollout.group_size)],
                rollout.max_tokens,
                rollout.temperature,
                rollout.stop,
            )
            for step, problems in wanted.items()
            for place, problem in enumerate(problems)
        ]
        samples = iter(self.solver.sample(requests))
        return {
            step: self.solver.score(
                [self.prompts[p] for p in problems], [next(samples) for _ in problems], step
            )
            for step, problems in wanted.items()
        }
