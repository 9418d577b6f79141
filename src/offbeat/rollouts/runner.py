"""Runs episodes side by side.

An episode is a generator. It yields what it needs, is sent the answer, and returns its result:

    samples = yield Generate(request)
    scores, logged = yield Grade(attempts, step)
    in_time = yield Wait(future, seconds)
    results = yield [episode, episode]
"""

import contextlib
import functools
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from offbeat.config.process import users_folder
from offbeat.inference import Sampler
from offbeat.models.hardware import release_idle_threads
from offbeat.records import Attempt
from offbeat.rewards import Scorer
from offbeat.rewards.failures import with_penalties
from offbeat.rollouts.waiting import Waiting
from offbeat.samples import Request, Sample

T = TypeVar("T")


@dataclass(frozen=True)
class Generate:
    """Asks for samples. Once `cancelled` is set the request is dropped, and the answer is no samples."""

    request: Request
    engine: str = "policy"
    cancelled: threading.Event | None = None
    on_drawn: Callable[[list[int]], None] | None = None  # hears of the tokens so far, after each step


@dataclass(frozen=True)
class Wait:
    """Asks whether another thread's work ended within a time. Other episodes go on meanwhile."""

    future: Future[Any]
    seconds: float | None = None


@dataclass(frozen=True)
class Grade:
    """Asks for a group's scores. A quick reward gets all that is asked for one step in a single call."""

    attempts: list[Attempt]
    step: int
    evaluating: bool = False


Episode = Generator[Generate | Grade | Wait | list[Any], Any, T]
Resume = Callable[[Any], None]
Place = tuple[int, ...]  # an episode's index among its siblings, after those of its ancestors


class RolloutRunner:
    def __init__(self, engines: Mapping[str, Sampler], scorer: Scorer) -> None:
        self.engines, self.scorer = engines, scorer
        self.seconds: dict[str, float] = defaultdict(float)  # by activity, until someone takes them out
        self._generating: dict[int, Resume] = {}
        self._watched: dict[int, Generate] = {}
        self._waiting: Waiting[tuple[Place, Resume]] = Waiting()
        self._grading: list[tuple[Place, Grade, Resume]] = []
        self._graded_early = 0  # how many of those the slow rewards have had
        self._keys, self._busy_since = itertools.count(), 0.0
        self._failure: Exception | None = None
        self._away: contextlib.ExitStack | None = None  # while episodes run, since a tool may call os.chdir

    def run(self, episode: Episode[T], check: Callable[[], None] = lambda: None) -> T:
        """Run an episode to its end, and return its result."""
        results: list[T] = []
        self.start(episode, results.append)
        self.finish(check)
        return results[0]

    def start(self, episode: Episode[Any], then: Resume = lambda _: None) -> None:
        if self._away is None:
            self._away = contextlib.ExitStack()
            self._away.enter_context(users_folder())
        self._waiting.all_quick |= not self._waiting
        self._advance(episode, None, (), then)

    def finish(self, check: Callable[[], None] = lambda: None) -> None:
        """Run all episodes to their end. `check` is called between steps, and may raise to pause them."""
        with self._away or contextlib.nullcontext():
            try:
                while self._failure is None and (self._generating or self._waiting or self._grading):
                    check()
                    self.poll()
            finally:
                self._away = None
        if self._failure:
            raise self._failure

    def poll(self) -> None:
        """Make one step of progress. A failure waits for `finish`, since a learner may be in mid-update."""
        try:
            if self._failure:
                return
            if self._waiting:
                self._wake()
            if not self._generating and not self._waiting:
                self._grade()
            elif len(self._grading) > self._graded_early and self.scorer.is_slow:
                self._grade_early()
            elif self._generating:
                self._generate()
        except Exception as error:
            self._failure = error

    def _advance(self, episode: Episode[Any], answer: Any, place: Place, then: Resume) -> None:
        try:
            asked = episode.send(answer)
        except StopIteration as end:
            return then(end.value)

        def resume(answer: Any) -> None:
            self._advance(episode, answer, place, then)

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
            self._grading.append((place, asked, resume))
        else:
            self._join(asked, place, resume)
        return None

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

    def _wake(self) -> None:
        """Resume the episodes whose calls have ended, in the order that they began."""
        ended = self._waiting.ended(block=not self._generating)
        self.seconds["tools"] += self._waiting.take_busy_seconds()
        for (_, resume), in_time in sorted(ended, key=lambda one: one[0][0]):
            resume(in_time)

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
        resume(samples)

    def _grade_early(self) -> None:
        """Run the slow rewards on finished groups while another thread goes on sampling.

        Rewards keep this thread, since many set an alarm. No episode resumes yet, so no batch depends on a clock.
        """
        by_step: dict[int, list[Attempt]] = defaultdict(list)
        done = threading.Event()
        for _, grade, _ in self._grading[self._graded_early :]:
            if not grade.evaluating:  # an evaluation has a group for each problem, which would be many calls
                by_step[grade.step] += grade.attempts
        self._graded_early = len(self._grading)

        def go_on() -> None:
            while self._generating and not done.is_set():
                self._generate()

        if by_step:
            release_idle_threads()
            with ThreadPoolExecutor(1, "sampling") as pool:
                sampling, started = pool.submit(go_on), time.perf_counter()
                try:
                    for step, attempts in by_step.items():
                        self.scorer.score_early(attempts, step)
                finally:
                    done.set()
                self.seconds["reward"] += time.perf_counter() - started
                sampling.result()

    def _grade(self) -> None:
        """Score what is waiting, in the order that the episodes began, so that finishing order cannot matter."""
        calls = defaultdict(list)
        for _, grade, resume in sorted(self._grading, key=lambda waiting: waiting[0]):
            calls[grade.step, grade.evaluating].append((grade.attempts, resume))
        self._grading, self._graded_early, answers = [], 0, []
        for (step, evaluating), parts in calls.items():
            started, scorer = time.perf_counter(), self.scorer.for_evaluation() if evaluating else self.scorer
            scores, logged = scorer.score([one for attempts, _ in parts for one in attempts], step)
            self.seconds["reward"] += time.perf_counter() - started
            in_turn = iter(scores)
            for attempts, resume in parts:
                group = [next(in_turn) for _ in attempts]
                # An evaluation values its failures over a whole set, and the same under any `on_error`.
                group = group if evaluating else with_penalties(group, scorer.on_error, scores)
                answers.append((resume, (group, logged)))
        for resume, answer in answers:
            resume(answer)
