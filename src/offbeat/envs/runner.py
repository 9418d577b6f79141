"""This module runs episodes side by side, and answers what they ask for."""

import contextlib
import functools
import itertools
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from offbeat.envs.episodes import Episode, Generate, Grade, Race, Wait
from offbeat.inference import Sampler
from offbeat.models.hardware import release_idle_threads
from offbeat.rewards import Scorer
from offbeat.rewards.failures import with_penalties
from offbeat.samples import Sample
from offbeat.usercode import users_code
from offbeat.usercode.process import torch_watch, users_folder
from offbeat.usercode.waiting import QUICK_SECONDS, Waiting

T = TypeVar("T")
log = logging.getLogger("offbeat")

_CALLING_SECONDS = 1.0  # after which the main thread looks up from users' calls, so that it can notice Ctrl-C
_NOTICE_SECONDS = 1.0  # that plain tools must have taken before they are worth a word


Resume = Callable[[Any], None]
Place = tuple[int, ...]  # an episode's index among its siblings, after those of its ancestors


class RolloutRunner:
    """A runner batches the episodes' requests, makes their calls of users' code, and has their groups scored."""

    def __init__(self, engines: Mapping[str, Sampler], scorer: Scorer) -> None:
        self.engines, self.scorer = engines, scorer
        self.version = 0  # of the policy's weights, which whoever changes them keeps up to date
        self.seconds: dict[str, float] = defaultdict(float)  # by activity, until someone takes them out
        self._generating: dict[int, Resume] = {}
        self._watched: dict[int, Generate] = {}
        self._waiting: Waiting[tuple[Place, Resume]] = Waiting()
        self._grading: list[tuple[Place, Grade, Resume]] = []
        self._ahead: list[tuple[Place, Grade, Resume]] = []
        self._graded_early = 0  # how many of those the slow rewards have had
        self._keys, self._busy_since = itertools.count(), 0.0
        self._began, self._calling_seconds = time.perf_counter(), 0.0
        self._failure: Exception | None = None
        self._away: contextlib.ExitStack | None = None  # while episodes run, since a tool may call os.chdir

    def run(self, episode: Episode[T], check: Callable[[], None] = lambda: None) -> T:
        """Run an episode to its end, and return its result."""
        results: list[T] = []
        self.start(episode, results.append)
        self.finish(check, until=lambda: results)
        return results[0]

    def start(self, episode: Episode[Any], then: Resume = lambda _: None) -> None:
        if self._away is None:
            self._away = contextlib.ExitStack()
            self._away.enter_context(users_folder())
        self._waiting.all_quick |= not self._waiting
        self._advance(episode, None, (), then)

    def finish(
        self, check: Callable[[], None] = lambda: None, until: Callable[[], object] | None = None
    ) -> None:
        """Run the episodes to their end, or `until` that is true. `check` may raise between steps to pause them."""
        until = until or (lambda: not (self._generating or self._waiting or self._grading or self._ahead))
        with self._away or users_folder():
            try:
                while self._failure is None and not until():
                    check()
                    self.poll()
            finally:
                self._away = None
        if self._failure:
            raise self._failure
        if self._calling_seconds > max((time.perf_counter() - self._began) / 2, _NOTICE_SECONDS):
            self._calling_seconds = float("-inf")  # it is said once
            log.warning(
                "Most of the time goes to your plain tools, environments or games, which are called one at a "
                "time. If they mostly wait, make them async, or raise rollout.tool_threads if they are thread-safe."
            )

    def clear_engines(self, check: Callable[[], None]) -> None:
        """Leave no request in any engine, so that the weights can change."""
        self.finish(check)

    def poll(self) -> None:
        """Make one step of progress. A failure waits for `finish`, since a learner may be in mid-update."""
        try:
            if self._failure:
                return
            if self._waiting.to_run:
                self._make_calls()
            if self._ahead:
                self._grade_ahead()
            else:
                self._grade_or_step()
        except Exception as error:
            self._failure = error

    def _grade_or_step(self) -> None:
        if self._grading and not self._generating and self._waiting.is_idle:
            self._grade()
        elif len(self._grading) > self._graded_early and self.scorer.slow:
            self._grade_early()
        else:
            self._step()

    def _advance(self, episode: Episode[Any], answer: Any, place: Place, then: Resume) -> None:
        try:
            asked = episode.send(answer)
        except StopIteration as end:
            return then(end.value)
        return self._take(asked, place, lambda answer: self._advance(episode, answer, place, then))

    def _take(self, asked: Any, place: Place, resume: Resume) -> None:
        """Set about what an episode has asked for. `resume` is given the answer."""
        if isinstance(asked, Generate):
            if not self._generating:
                self._busy_since = time.perf_counter()
            self._generating[key := next(self._keys)] = resume
            self.engines[asked.engine].add(key, asked.request)
            if asked.cancelled:
                self._watched[key] = asked
        elif isinstance(asked, Wait):
            self._waiting.add(asked.future, asked.seconds, (place, resume))
        elif isinstance(asked, Grade):
            (self._ahead if asked.ahead else self._grading).append((place, asked, resume))
        else:
            self._join(asked.episodes if isinstance(asked, Race) else asked, place, resume)

    def _join(self, episodes: list[Episode[Any]], place: Place, then: Resume) -> None:
        results: dict[int, Any] = {}

        def collect(index: int, result: Any) -> None:
            results[index] = result
            if len(results) == len(episodes):
                then([results[index] for index in range(len(episodes))])

        for index, episode in enumerate(episodes):
            self._advance(episode, None, (*place, index), functools.partial(collect, index))
        if not episodes:
            then([])

    def _step(self, beside: bool = False) -> None:
        """Resume the episodes whose calls have ended, in the order that they began, and let the engines step."""
        if self._waiting:
            ended = self._waiting.ended(block=not self._generating and (beside or not self._waiting.to_run))
            self.seconds["tools"] += self._waiting.busy_seconds
            self._waiting.busy_seconds = 0.0
            for (_, resume), in_time in sorted(ended, key=lambda one: one[0][0]):
                resume(in_time)
        if self._generating:
            self._generate()

    def _generate(self) -> None:
        for engine in self.engines.values():
            for key, samples in engine.step().items():
                self._answer(key, samples)
        for key, asked in list(self._watched.items()):
            if asked.cancelled and asked.cancelled.is_set():
                self.engines[asked.engine].abort(key)
                self._answer(key, [])
            elif asked.on_drawn:
                asked.on_drawn(self.engines[asked.engine].drawn(key))

    def _answer(self, key: int, samples: list[Sample]) -> None:
        resume = self._generating.pop(key)
        self._watched.pop(key, None)
        if not self._generating:
            self.seconds["sampling"] += time.perf_counter() - self._busy_since
        resume(self._stamped(samples))

    def _stamped(self, samples: list[Sample]) -> list[Sample]:
        return [replace(one, versions=[self.version] * len(one.token_ids)) for one in samples]

    @contextlib.contextmanager
    def _sampling_beside(self) -> Iterator[None]:
        """Has another thread go on with the episodes while users' code has this one, unless it changes torch."""
        done, torch_is_ours = threading.Event(), torch_watch()

        def go_on() -> None:
            while (self._generating or self._waiting) and not done.is_set() and torch_is_ours():
                self._step(beside=True)

        release_idle_threads()
        with ThreadPoolExecutor(1, "sampling") as pool:
            sampling = pool.submit(go_on)
            try:
                yield
            finally:
                done.set()
                self._waiting.unblock()
            sampling.result()

    def _make_calls(self) -> None:
        """Make the calls of plain functions in turn. While they are quick, the engine waits for them."""
        calls, quick, started = self._waiting.to_run, self._waiting.all_quick, time.perf_counter()
        with contextlib.nullcontext() if quick else self._sampling_beside(), users_code():
            while calls and (before := time.perf_counter()) < started + _CALLING_SECONDS:
                calls.popleft().run_here()
                self._calling_seconds += (seconds := time.perf_counter() - before)
                if quick and seconds > QUICK_SECONDS:
                    self._waiting.all_quick = False
                    return

    def _grade_early(self) -> None:
        """Give the slow rewards the groups that have ended. None resumes yet, so no batch depends on a clock."""
        # An evaluation has a group for each problem, which would be many calls.
        grades = [grade for _, grade, _ in self._grading[self._graded_early :] if not grade.evaluating]
        self._graded_early = len(self._grading)
        if grades:
            with self._sampling_beside():
                self._score_early(self.scorer.slow, grades)

    def _grade_ahead(self) -> None:
        asked, self._ahead = sorted(self._ahead, key=lambda waiting: waiting[0]), []
        self._score_early(self.scorer.reads_environments, [grade for _, grade, _ in asked])
        for *_, resume in asked:
            resume(None)

    def _score_early(self, names: list[str], grades: list[Grade]) -> None:
        started, calls = time.perf_counter(), defaultdict[tuple[int, bool], list[Any]](list)
        for grade in grades:
            calls[grade.step, grade.evaluating] += grade.trajectories
        for (step, evaluating), trajectories in calls.items():
            (self.scorer.for_evaluation() if evaluating else self.scorer).score_early(
                names, trajectories, step
            )
        self.seconds["reward"] += time.perf_counter() - started

    def _grade(self) -> None:
        """Score what is waiting, in the order that the episodes began, so that finishing order cannot matter."""
        asked, self._grading, self._graded_early = sorted(self._grading, key=lambda one: one[0]), [], 0
        self._score([(grade, resume) for _, grade, resume in asked])

    def _score(self, asked: list[tuple[Grade, Resume]]) -> None:
        calls, answers = defaultdict(list), []
        for grade, resume in asked:
            calls[grade.step, grade.evaluating].append((grade.trajectories, resume))
        for (step, evaluating), parts in calls.items():
            started, scorer = time.perf_counter(), self.scorer.for_evaluation() if evaluating else self.scorer
            scores, logged = scorer.score([one for trajectories, _ in parts for one in trajectories], step)
            self.seconds["reward"] += time.perf_counter() - started
            in_turn = iter(scores)
            for trajectories, resume in parts:
                group = [next(in_turn) for _ in trajectories]
                # An evaluation values its failures over a whole set, and the same under any `on_error`.
                group = group if evaluating else with_penalties(group, scorer.on_error, scores)
                answers.append((resume, (group, logged)))
        for resume, answer in answers:
            resume(answer)
