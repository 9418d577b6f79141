"""Samples each step's batch. All the steps of one version decode together, so staleness buys batch size."""

import dataclasses
import functools
import random
import time
from collections.abc import Callable, Sequence

from offbeat.config import Config
from offbeat.records import Batch, Group, Prompt, Skipping
from offbeat.rollouts.mel import LessonGenerator
from offbeat.rollouts.metrics import rollout_metrics
from offbeat.rollouts.order import Order, count_signal
from offbeat.rollouts.runner import Episode
from offbeat.rollouts.single_turn import Player
from offbeat.samples import Request
from offbeat.seeds import derive_seed

_WAVE = 8192  # completions held in memory at once


@dataclasses.dataclass(frozen=True)
class SampledBatches:
    config: Config
    prompts: Sequence[Prompt]
    player: Player
    mel: LessonGenerator | None = None
    skipping: Skipping | None = None  # for `data.order: signal`

    @functools.cached_property
    def order(self) -> Order:
        return Order(self.config, self.prompts)

    def batches(self, steps: range, version: int, put: Callable[[Batch], None]) -> Episode[None]:
        """Hand `put` one batch for each step, in order."""
        size = max(_WAVE // (self.config.rollout.prompts * self.config.rollout.group_size), 1)
        for start in range(0, len(steps), size):
            wave, started = steps[start : start + size], time.perf_counter()
            # A checkpoint may come at any moment, so `skipping` changes only as the wave's batches are put.
            draft = self.skipping and Skipping(self.skipping.streaks, dict(self.skipping.skipped))
            chosen = [self._choose(step, draft) for step in wave]
            results = yield [self._batch(step, version, *own) for step, own in zip(wave, chosen, strict=True)]
            batches = [batch for batch, _ in results]
            sampled = time.perf_counter()
            lessons = (yield from self.mel.lessons(batches)) if self.mel else {}
            times = {"seconds": sampled - started, "mel_seconds": time.perf_counter() - sampled}
            shares = {name: seconds / len(wave) for name, seconds in times.items()}
            for batch in batches:
                put(dataclasses.replace(batch, lessons=lessons.get(batch.step, []), **shares))
            if self.skipping and draft:
                self.skipping.skipped = draft.skipped
                for problem, group in (pair for _, pairs in results for pair in pairs):
                    count_signal(self.skipping.streaks, problem, group)

    def _choose(self, step: int, skipping: Skipping | None) -> tuple[list[int], dict[str, int]]:
        if skipping is None:
            return self.order.of_step(step), {}
        before = sum(skipping.skipped.values())
        return self.order.of_step(step, skipping), {
            "prompts_skipped": sum(skipping.skipped.values()) - before
        }

    def _batch(
        self, step: int, version: int, problems: list[int], metrics: dict[str, int]
    ) -> Episode[tuple[Batch, list[tuple[int, Group]]]]:
        """Give the batch, and each problem's group from before any refill."""
        config = self.config
        groups, logged = yield from self._groups(problems, step, attempt=0)
        seen, first = list(groups), list(zip(problems, groups, strict=True))
        # In DAPO, a group with equal rewards gives its place to a fresh prompt. Metrics still cover both.
        for attempt in range(1, config.algorithm.refill_tries + 1):
            if flat := [place for place, group in enumerate(groups) if not group.has_signal]:
                # These are drawn apart from the epoch's order, so that later steps keep their prompts.
                draws = random.Random(derive_seed(config.seed, "refill", step, attempt))
                pools = [self.order.sources[groups[place].prompt.problem.source] for place in flat]
                fresh, _ = yield from self._groups(
                    [pool[draws.randrange(len(pool))] for pool in pools], step, attempt
                )
                seen += fresh
                for place, group in zip(flat, fresh, strict=True):
                    groups[place] = group
        return Batch(step, version, groups, metrics=logged | rollout_metrics(seen) | metrics), first

    def _groups(
        self, problems: list[int], step: int, attempt: int
    ) -> Episode[tuple[list[Group], dict[str, float]]]:
        rollout, episodes = self.config.rollout, []
        for place, prompt in enumerate(self.prompts[problem] for problem in problems):
            seeds = [
                derive_seed(self.config.seed, "rollout", step, attempt, place, i)
                for i in range(rollout.group_size)
            ]
            request = Request(
                prompt.ids,
                seeds,
                rollout.max_tokens,
                rollout.temperature,
                rollout.stop,
                images=prompt.problem.images,
                truncation=rollout.truncation,
                top_logprobs=self.config.algorithm.score_centering,
            )
            episodes.append(self.player.play(prompt, request, step))
        results = yield episodes
        return [group for group, _ in results], results[0][1]
