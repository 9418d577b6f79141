"""Policy gradients sample a group of episodes for each problem, and credit each by how it compares with the rest."""

import functools
import random

from offbeat.envs import Episode, Sampling
from offbeat.envs.metrics import rollout_metrics
from offbeat.learner import Learner
from offbeat.methods.method import Method, State
from offbeat.methods.order import Order, PromptFilter
from offbeat.records import Batch, Group
from offbeat.samples import TrainSample
from offbeat.seeds import derive_seed


class PolicyGradient(Method):
    """This is every preset from `reinforce` to `grpo`. They differ only in their `Objective`."""

    @functools.cached_property
    def order(self) -> Order:
        return Order(self.config, self.inputs.train)

    def collect(self, steps: range, version: int, state: State) -> Episode[list[Batch]]:
        skipper = PromptFilter(state) if self.config.data.order == "signal" else None
        # Every step's problems are chosen before any is sampled, so that they do not depend on who finishes first.
        chosen = [self._choose(step, skipper) for step in steps]
        results = yield [self._batch(step, version, *own) for step, own in zip(steps, chosen, strict=True)]
        if skipper:
            for problem, group in (pair for _, pairs in results for pair in pairs):
                skipper.count(problem, group)
        return [batch for batch, _ in results]

    def credit(self, batch: Batch, learner: Learner) -> list[TrainSample]:
        rollout, seed = self.config.rollout, derive_seed(self.config.seed, "advantages", batch.step)
        return self.objective.train_samples(batch.groups, rollout.max_tokens, rollout.temperature, seed)

    def _choose(self, step: int, skipper: PromptFilter | None) -> tuple[list[int], dict[str, int]]:
        if skipper is None:
            return self.order.of_step(step), {}
        before = skipper.total
        return self.order.of_step(step, skipper), {"prompts_skipped": skipper.total - before}

    def _batch(
        self, step: int, version: int, problems: list[int], metrics: dict[str, int]
    ) -> Episode[tuple[Batch, list[tuple[int, Group]]]]:
        """Give the batch, and each problem's group from before any refill."""
        groups, logged = yield from self._groups(problems, step, attempt=0)
        seen, first = list(groups), list(zip(problems, groups, strict=True))
        # In DAPO, a group with equal rewards gives its place to a fresh prompt. Metrics still cover both.
        for attempt in range(1, self.config.algorithm.refill_tries + 1):
            if flat := [place for place, group in enumerate(groups) if not group.has_signal]:
                # These are drawn apart from the epoch's order, so that later steps keep their prompts.
                draws = random.Random(derive_seed(self.config.seed, "refill", step, attempt))
                pools = [self.order.sources[groups[place].problem.source] for place in flat]
                others = [pool[draws.randrange(len(pool))] for pool in pools]
                fresh, _ = yield from self._groups(others, step, attempt)
                seen += fresh
                for place, group in zip(flat, fresh, strict=True):
                    groups[place] = group
        return Batch(step, version, groups, logged | rollout_metrics(seen) | metrics), first

    def _groups(
        self, problems: list[int], step: int, attempt: int
    ) -> Episode[tuple[list[Group], dict[str, float]]]:
        rollout, episodes = self.config.rollout, []
        sampling = Sampling.of(self.config, top_logprobs=self.config.algorithm.score_centering)
        for place, prompt in enumerate(self.inputs.train[problem] for problem in problems):
            seeds = [
                derive_seed(self.config.seed, "rollout", step, attempt, place, i)
                for i in range(rollout.group_size)
            ]
            episodes.append(self.inputs.envs.rollout(prompt, seeds, sampling, step))
        results = yield episodes
        return [group for group, _ in results], results[0][1]
