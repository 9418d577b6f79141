"""Policy gradients sample a group of episodes for each problem, and credit each by how it compares with the rest."""

import functools
import random
import statistics
from collections.abc import Iterable
from typing import TypedDict

from offbeat.envs import Episode, Race, Sampling
from offbeat.envs.metrics import rollout_metrics
from offbeat.learner import Learner
from offbeat.methods.method import Method, State
from offbeat.methods.order import Order, PromptFilter
from offbeat.records import Batch, Group
from offbeat.samples import TrainSample
from offbeat.seeds import derive_seed

Slot = list[int]  # the step and the place that name a group's seeds, and the index of its problem


class Plan(TypedDict):
    """A plan says which groups a step has yet to get. It is part of the state, so a resume loses none."""

    slots: list[Slot]
    metrics: dict[str, int]


class PolicyGradient(Method):
    """This is every preset from `reinforce` to `grpo`. They differ only in their `Objective`."""

    @functools.cached_property
    def order(self) -> Order:
        return Order(self.config, self.inputs.train)

    @functools.cached_property
    def _before_refills(self) -> dict[int, list[Group]]:
        """These are the groups of each step that is collected and not yet remembered, in the order of its slots."""
        return {}

    def collect(self, steps: range, version: int, state: State) -> Episode[list[Batch]]:
        # Every step's problems are chosen before any is sampled, so that they do not depend on who finishes first.
        plans = state.setdefault("plans", {})
        for step in steps:
            if str(step) not in plans:  # a resumed run has those of the steps that were under way
                plans[str(step)] = self._plan(step, state)
        return (yield [self._batch(step, version, plans) for step in steps])

    def remember(self, batch: Batch, state: State) -> None:
        if batch.step not in self._before_refills:  # a subclass has collected it in its own way
            return
        slots, groups = state["plans"].pop(str(batch.step))["slots"], self._before_refills.pop(batch.step)
        if self.config.data.order == "signal":
            for (*_, problem), group in zip(slots, groups, strict=True):
                PromptFilter(state).count(problem, group)

    def credit(self, batch: Batch, learner: Learner) -> list[TrainSample]:
        rollout, seed = self.config.rollout, derive_seed(self.config.seed, "advantages", batch.step)
        return self.objective.train_samples(batch.groups, rollout.max_tokens, rollout.temperature, seed)

    def _plan(self, step: int, state: State) -> Plan:
        if self.config.data.order != "signal":
            return Plan(slots=_slots(step, self.order.of_step(step)), metrics={})
        before = (skipper := PromptFilter(state)).total
        slots = _slots(step, self.order.of_step(step, skipper))
        return Plan(slots=slots, metrics={"prompts_skipped": skipper.total - before})

    def _batch(self, step: int, version: int, plans: dict[str, Plan]) -> Episode[Batch]:
        plan = plans[str(step)]
        episodes = [self._play(slot, attempt=0) for slot in plan["slots"]]
        # Groups race only those that began with them. A later one would take a place that an earlier one needs.
        played = yield Race(episodes, pool=version)
        slots, groups, logs = map(list, zip(*sorted(played, key=lambda one: one[0]), strict=True))
        trade(plan, slots, plans.values())
        seen, self._before_refills[step] = list(groups), list(groups)
        # In DAPO, a group with equal rewards gives its place to a fresh prompt. Metrics still cover both.
        for attempt in range(1, self.config.algorithm.refill_tries + 1):
            if flat := [place for place, group in enumerate(groups) if not group.has_signal]:
                # These are drawn apart from the epoch's order, so that later steps keep their prompts.
                draws = random.Random(derive_seed(self.config.seed, "refill", step, attempt))
                pools = [self.order.sources[groups[place].problem.source] for place in flat]
                others = [pool[draws.randrange(len(pool))] for pool in pools]
                refills = yield [self._play(slot, attempt) for slot in _slots(step, others)]
                fresh = [group for _, group, _ in refills]
                seen += fresh
                for place, group in zip(flat, fresh, strict=True):
                    groups[place] = group
        keys = dict.fromkeys(key for log in logs for key in log)
        logged = {key: statistics.mean(log[key] for log in logs if key in log) for key in keys}
        return Batch(step, version, groups, logged | rollout_metrics(seen) | plan["metrics"])

    def _play(self, slot: Slot, attempt: int) -> Episode[tuple[Slot, Group, dict[str, float]]]:
        """Play a slot's group, and give it with the metrics that the rewards logged."""
        (step, place, problem), size = slot, self.config.rollout.group_size
        seeds = [derive_seed(self.config.seed, "rollout", step, attempt, place, i) for i in range(size)]
        sampling = Sampling.of(self.config, top_logprobs=self.config.algorithm.score_centering)
        group, logged = yield from self.inputs.envs.rollout(self.inputs.train[problem], seeds, sampling, step)
        return slot, group, logged


def _slots(step: int, problems: list[int]) -> list[Slot]:
    return [[step, place, problem] for place, problem in enumerate(problems)]


def trade(plan: Plan, taken: list[Slot], plans: Iterable[Plan]) -> None:
    """Give a plan the slots that its step took, and its own to those who lost them, so that each is in one plan."""
    if spare := [slot for slot in plan["slots"] if slot not in taken]:
        for other in plans:
            if other is not plan:
                other["slots"] = [spare.pop() if slot in taken else slot for slot in other["slots"]]
    plan["slots"] = taken
