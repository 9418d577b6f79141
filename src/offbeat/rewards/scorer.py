"""This module adds up a weighted list of rewards, and reports their failures."""

import copy
import functools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple, Self

from offbeat.config.rewards import BUILT_IN_REWARDS, Reward
from offbeat.errors import RunError
from offbeat.records import STOP_REASONS, Problem, Score, Trajectory
from offbeat.rewards.base import RewardContext, RewardFn, RewardResult
from offbeat.rewards.builtin import BUILT_IN, SANDBOXED, OverlongReward
from offbeat.rewards.failures import BreakageWatch, ErrorLog
from offbeat.rewards.parallel import in_background
from offbeat.rewards.user.conventions import as_result, numbers_in
from offbeat.rewards.user.reward import UserReward
from offbeat.usercode import load_plugin, users_code

logger = logging.getLogger("offbeat")

SLOW_SECONDS = 0.25  # of waiting in a step, past which a reward is worth overlapping with sampling

# The metrics that are ours to write, besides each reward's own. docs/metrics.md defines them.
_OUR_METRICS = (
    *("step", "version", "format_version", "reward", "reward_std", "reward_errors", "response_length"),
    *("tokens", "truncated_fraction", "signal_fraction", "clip_fraction", "kl", "entropy", "sampler_gap"),
    *("staleness", "loss", "grad_norm", "lr", "skipped", "seconds", "same_answer_fraction"),
    *("updates", "teacher_kl"),
)
# These are ours only in runs of several turns.
_EPISODE_METRICS = (
    "turns",
    "rows_per_episode",
    "tools/calls",
    "tools/errors",
    *(f"stop/{r}" for r in STOP_REASONS),
)
_OUR_SECTIONS = ("seconds/", "eval/", "mel/")


class _Call(NamedTuple):
    trajectories: Sequence[Trajectory]  # held, so that no later one can take an identity of theirs
    results: dict[int, RewardResult]  # by the trajectory's identity
    metrics: dict[str, list[float]]
    waited: float


Calls = dict[str, _Call]  # by reward


class Scorer:
    """A scorer scores trajectories with a weighted list of rewards. It loads and checks users' functions at once."""

    def __init__(
        self,
        rewards: Sequence[Reward],
        correct_at: float = 1.0,
        total_steps: int = 0,
        tokenizer: Any = None,
        by_source: Mapping[str, Sequence[Reward]] | None = None,
        max_tokens: int | None = None,
        device: str = "auto",
        reserved: Sequence[str] = (),
        on_error: float | str = "lowest",
        judged_together: int = 1,
    ) -> None:
        """`by_source` has the rewards that take the place of `rewards` on problems from those sources.

        `reserved` names the metrics that are ours only under this run's settings. Code counts as broken if it fails
        throughout `judged_together` calls of `score`.
        """
        self._ours = (*_OUR_METRICS, *reserved)
        lists: dict[str | None, Sequence[Reward]] = {None: rewards, **(by_source or {})}  # type: ignore[dict-item]
        rewards, places = _pooled(lists)
        self._reward_fns = [_load(reward, device) for reward in rewards]
        self._correct_at, self.max_tokens = correct_at, max_tokens
        self.total_steps, self.steps_per_epoch = total_steps, math.inf
        self.on_error, self._errors = on_error, ErrorLog()
        self._own_graders: set[str] = set()  # the agents that have returned a reward themselves
        self._watches: dict[str, BreakageWatch] = defaultdict(lambda: BreakageWatch(judged_together))
        self._evaluating = False
        self._renamed: set[str] = set()
        self.tokenizer = tokenizer
        self.names = _unique([reward_fn.name for reward_fn in self._reward_fns])
        self._weights = {name: reward.weight for name, reward in zip(self.names, rewards, strict=True)}
        self._slow = dict.fromkeys(self.names, False)
        self._early: dict[tuple[str, int], list[_Call]] = defaultdict(list)  # by reward and step
        self._names_by_source = {source: [self.names[at] for at in found] for source, found in places.items()}
        self._built_in = {
            name for name, one in zip(self.names, rewards, strict=True) if one.fn in BUILT_IN_REWARDS
        }
        self.overlapping = [
            name for name, fn in zip(self.names, self._reward_fns, strict=True) if fn.overlaps
        ]
        self.reads_environments = [
            name
            for name, fn in zip(self.names, self._reward_fns, strict=True)
            if isinstance(fn, UserReward) and fn.takes("environments")
        ]

    def needs_gold(self, problem: Problem) -> bool:
        return not self._built_in.isdisjoint(self._names_for(problem))

    def _names_for(self, problem: Problem) -> list[str]:
        return self._names_by_source.get(problem.source, self._names_by_source[None])

    def _open(self, trajectories: Sequence[Trajectory], name: str) -> list[Trajectory]:
        """Picks a reward's trajectories. Episodes that broke, or whose own reward is final, go to none."""
        own = [one for one in trajectories if name in self._names_for(one.problem)]
        return [one for one in own if not (one.failure or one.reward_is_final)]

    def score(
        self, trajectories: Sequence[Trajectory], step: int = 0
    ) -> tuple[list[Score], dict[str, float]]:
        """Returns one score per trajectory, and the mean of each metric that users' functions logged.

        A failure has no reward yet, since `with_penalties` needs its group for that.
        """
        episodes = [one for one in trajectories if one.env]
        self._own_graders.update(str(one.env) for one in episodes if one.reward_is_final)
        if episodes and not self._evaluating:
            # A limit shows what the model cannot do yet, and not that the code is broken.
            results = [RewardResult(None) if one.limit else _own_result(one) for one in episodes]
            self._stop_if_broken("", trajectories, results, f"{episodes[0].env} broke in every episode")
        with users_code():
            columns, logged = self._ask_rewards(trajectories, step)
        parts = (
            {
                name: columns[name][id(one)]
                for name in self._names_for(one.problem)
                if id(one) in columns.get(name, ())
            }
            for one in trajectories
        )
        named = [self._with_own(own, one) for own, one in zip(parts, trajectories, strict=True)]
        for source in dict.fromkeys(str(one.env) for one in episodes):
            results = [own.get(source, RewardResult(None)) for own in named]
            self._warn_of_errors(source, trajectories, results, "An episode of")
        returned, numbers = [as_result(None, one.extra).extra for one in trajectories], defaultdict(list)
        for name, value in (pair for extra in returned for pair in numbers_in(extra)):
            numbers[self._metric_key(name, True)].append(value)
        return list(map(self._combine, named, returned)), {k: fmean(v) for k, v in numbers.items()} | logged

    def _with_own(self, named: dict[str, RewardResult], episode: Trajectory) -> dict[str, RewardResult]:
        """Adds the reward that an environment, game or agent gave, or its failure, to the rewards' results."""
        if episode.env is None:
            return named
        values = [episode.env_reward, *(result.value for result in named.values())]
        if episode.limit and not episode.failure and not any(result.failed for result in named.values()):
            # The rewards may score its last turn, but not in place of an agent that gives its own.
            if episode.env in self._own_graders or all(value is None for value in values):
                error = f"it reached rollout.{episode.limit} before it gave a reward"
                return {episode.env: RewardResult(None, error, blamed=bool(episode.turns))}
            if episode.env_reward == 0 and not any(values):  # stalling must not beat losing
                return named | {episode.env: RewardResult(0.0, blamed=True)}
        if episode.env_reward is None and episode.failure is None:
            return named
        return named | {episode.env: _own_result(episode)}

    def _ask_rewards(
        self, everything: Sequence[Trajectory], step: int
    ) -> tuple[dict[str, dict[int, RewardResult]], dict[str, float]]:
        columns, asked = {}, set(map(id, everything))
        logged: dict[str, list[tuple[float, float]]] = defaultdict(list)  # each value with its call's share
        own = {name: self._open(everything, name) for name in self.names}
        late = self._call_each(self.names, everything, step)
        for name, reward_fn in zip(self.names, self._reward_fns, strict=True):
            if not (trajectories := own[name]):
                continue
            early = self._early.pop((name, step), [])
            if others := [call for call in early if not call.results.keys() <= asked]:
                self._early[name, step] = others
            calls = [call for call in early if call.results.keys() <= asked] + (
                [late[name]] if name in late else []
            )
            may_wait = reward_fn.overlaps or isinstance(reward_fn, UserReward)
            self._slow[name] = may_wait and sum(call.waited for call in calls) > SLOW_SECONDS
            found = {key: result for call in calls for key, result in call.results.items()}
            columns[name], results = found, [found[id(trajectory)] for trajectory in trajectories]
            if not self._evaluating:
                self._stop_if_broken(
                    name, trajectories, results, f"The reward {name} failed on every completion"
                )
            self._warn_of_errors(name, trajectories, results, "The reward")
            for call in calls:
                for key, values in call.metrics.items():
                    logged[self._metric_key(key, bool(trajectories[0].env))] += [
                        (x, len(call.results) / len(found)) for x in values
                    ]
        return columns, {key: fmean(*zip(*weighted, strict=True)) for key, weighted in logged.items()}

    @property
    def slow(self) -> list[str]:
        """These rewards spent their last step waiting, as on a server."""
        return [name for name in self.names if self._slow[name]]

    def score_early(self, names: Sequence[str], trajectories: Sequence[Trajectory], step: int) -> None:
        """Gives some rewards these trajectories now, and keeps the results for the step's `score`."""
        with users_code():
            self.keep(self._call_each(names, trajectories, step), step)

    def begin(self, trajectories: Sequence[Trajectory], step: int) -> Future[Calls]:
        """Starts the rewards that can wait on other threads. Give the result to `keep`."""
        calls = self._calls(self.overlapping, trajectories, step)
        waiting = {name: in_background(call) for name, call in calls.items()}
        return in_background(lambda: {name: future.result() for name, future in waiting.items()})

    def keep(self, calls: Calls, step: int) -> None:
        for name, call in calls.items():
            self._early[name, step].append(call)

    def check(self, problems: Sequence[Problem], has_turns: bool) -> None:
        """Refuses a reward that could not score these problems, before any model loads."""
        for name, reward_fn in zip(self.names, self._reward_fns, strict=True):
            with users_code():
                reward_fn.check([one for one in problems if name in self._names_for(one)], has_turns)

    def _call_each(self, names: Sequence[str], trajectories: Sequence[Trajectory], step: int) -> Calls:
        """Calls these rewards. Those that wait do so side by side."""
        calls = self._calls(names, trajectories, step)
        waiting = {name: in_background(call) for name, call in calls.items() if name in self.overlapping}
        done = {name: call() for name, call in calls.items() if name not in waiting}
        return done | {name: future.result() for name, future in waiting.items()}

    def _calls(
        self, names: Sequence[str], trajectories: Sequence[Trajectory], step: int
    ) -> dict[str, Callable[[], _Call]]:
        """Prepares a call of each reward, on those of its trajectories that it has not had."""
        reward_fns, calls = dict(zip(self.names, self._reward_fns, strict=True)), dict[str, Any]()
        for name in names:
            had = {key for call in self._early.get((name, step), ()) for key in call.results}
            if own := [one for one in self._open(trajectories, name) if id(one) not in had]:
                calls[name] = functools.partial(self._call, reward_fns[name], own, step)
        return calls

    def _call(self, reward_fn: RewardFn, trajectories: Sequence[Trajectory], step: int) -> _Call:
        context = RewardContext(
            step,
            self.total_steps,
            self.tokenizer,
            self._evaluating,
            self.max_tokens,
            step / self.steps_per_epoch,
        )
        started = time.perf_counter() - time.thread_time()
        results = dict(zip(map(id, trajectories), reward_fn(trajectories, context), strict=True))
        return _Call(
            trajectories, results, context.metrics, time.perf_counter() - time.thread_time() - started
        )

    def for_evaluation(self) -> Self:
        """Returns a copy that lets a reward fail on a whole set, since some raise on every wrong answer."""
        scorer = copy.copy(self)
        scorer._evaluating = True
        return scorer

    def close(self) -> None:
        self._errors.close()
        for reward_fn in self._reward_fns:
            reward_fn.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _metric_key(self, name: str, has_turns: bool) -> str:
        """Returns the key for a metric that a user's function logged, under `user/` if its name is one of ours."""
        parts = [f"reward/{part}" for part in self.names]
        if name not in (*self._ours, *parts, *_EPISODE_METRICS * has_turns) and not name.startswith(
            _OUR_SECTIONS
        ):
            return name
        if name not in self._renamed:
            self._renamed.add(name)
            logger.warning(
                "log_metric: %s is a name of offbeat's, so yours is logged as user/%s.", name, name
            )
        return f"user/{name}"

    def _combine(self, named: Mapping[str, RewardResult], from_agent: Mapping[str, Any]) -> Score:
        results = named.values()
        terms = [
            self._weights.get(name, 1.0) * one.value for name, one in named.items() if one.value is not None
        ]
        # Summing only the parts that worked would count the failed part as 0.
        whole = bool(terms) and not any(one.failed for one in results)
        first = next((one.value for one in results if one.value is not None), -math.inf)
        failed = tuple(name for name, one in named.items() if one.blamed)
        extra = dict(from_agent)
        for name, one in named.items():  # two judges, say, log under one key
            extra |= {f"{name}/{key}" if key in extra else key: value for key, value in one.extra.items()}
        return Score(
            reward=math.fsum(terms) if whole else None,
            correct=whole and not failed and first >= self._correct_at,
            parts={name: one.value for name, one in named.items()},
            extra=extra,
            error="; ".join(f"{name}: {one.error}" for name, one in named.items() if one.error) or None,
            failed=failed,
        )

    def _stop_if_broken(
        self, name: str, trajectories: Sequence[Trajectory], results: Sequence[RewardResult], what: str
    ) -> None:
        one_problem = all(one.problem.columns is trajectories[0].problem.columns for one in trajectories)
        if self._watches[name].is_broken([one.failed for one in results], one_problem):
            raise RunError(f"{what}. On {_row(trajectories, 0)}: {results[0].error}") from results[0].cause

    def _warn_of_errors(
        self, name: str, trajectories: Sequence[Trajectory], results: Sequence[RewardResult], kind: str
    ) -> None:
        def effect(result: RewardResult) -> str:
            if self._evaluating or not result.failed:
                return "counts as wrong"
            if not result.blamed or self.on_error == "skip":
                return "gets no reward"
            return f"gets the reward for a failure (on_error={self.on_error})"

        errors = [
            f"{kind} {name} failed on {_row(trajectories, index)}: {one.error}. The answer {effect(one)}."
            for index, one in enumerate(results)
            if one.error
        ]
        self._errors.add(name, errors)


def _pooled(lists: Mapping[str | None, Sequence[Reward]]) -> tuple[list[Reward], dict[str | None, list[int]]]:
    """Lists each reward once however many sources share it, and gives the places of each source's rewards."""
    pool: list[Reward] = []
    places: dict[str | None, list[int]] = {source: [] for source in lists}
    for source, rewards in lists.items():
        for reward in rewards:
            same = (at for at, one in enumerate(pool) if one == reward and at not in places[source])
            places[source].append(place := next(same, len(pool)))
            pool[place : place + 1] = [reward]
    return pool, places


def _own_result(episode: Trajectory) -> RewardResult:
    result = RewardResult(None, episode.failure) if episode.failure else as_result(episode.env_reward, {})
    return replace(result, blamed=result.failed and bool(episode.turns))


def _load(reward: Reward, device: str) -> RewardFn:
    if reward.judge:
        from offbeat.rewards.judge import JudgeReward

        return JudgeReward(reward.judge, reward.timeout, reward.concurrency)
    if reward.model:
        from offbeat.rewards.model import ModelReward  # which loads torch

        return ModelReward(reward.model, device)
    if reward.fn == "overlong":
        return OverlongReward(reward.buffer)
    if callable(reward.fn):
        return UserReward(reward.fn, reward.timeout, None, reward.concurrency)
    if reward.fn in SANDBOXED:
        return SANDBOXED[reward.fn](reward)
    if reward.fn in BUILT_IN:
        return BUILT_IN[reward.fn]()
    return UserReward(
        load_plugin(reward.fn, "reward"), reward.timeout, reward.fn.rpartition(":")[2], reward.concurrency
    )


def _unique(names: Sequence[str]) -> list[str]:
    """Numbers repeated names: `["f", "g", "f"]` gives `["f", "g", "f-2"]`."""
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return [f"{name}-{seen + 1}" if seen else name for name, seen in zip(names, repeats, strict=True)]


def _row(trajectories: Sequence[Trajectory], index: int) -> str:
    return trajectories[index].problem.origin or f"completion {index + 1} of the batch"
