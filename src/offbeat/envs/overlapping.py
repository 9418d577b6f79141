"""This module runs episodes that go on while the weights change, for `schedule.max_staleness`."""

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from offbeat.envs.episodes import Episode, Generate, Grade, Race
from offbeat.envs.runner import Place, Resume, RolloutRunner
from offbeat.inference import Sampler
from offbeat.models.hardware import release_idle_threads
from offbeat.rewards.scorer import Calls, Scorer
from offbeat.samples import Sample
from offbeat.seeds import derive_seed
from offbeat.usercode import users_code
from offbeat.usercode.process import torch_watch
from offbeat.usercode.waiting import POLL_SECONDS

T = TypeVar("T")
_NOTHING = Sample([], [], truncated=True)  # the answer to a request that has drawn nothing


class Answer(NamedTuple):
    """This records that a request got these samples or, with none, that a group got its scores."""

    name: int
    version: int
    samples: list[Sample] | None


class _Part(Generate):
    """Asks for samples, which may come unfinished."""


class _Whole(NamedTuple):
    """This is a group whose episodes have all ended, with the call of its judges if it has any."""

    grade: Grade
    resume: Resume
    judging: Future[Calls] | None


class OverlappingRunner(RolloutRunner):
    """This runner can take its requests out of the engines at any moment, and continue them under new weights.

    A request that goes on is a new one, whose prompt ends with the tokens so far. So it computes all of its cache
    afresh, and no engine ever holds anything of two versions. Each group is scored alone, as soon as it is whole.

    If the runner `repeats`, which takes single turns, no clock decides anything. It then logs every answer that it
    gives, and the same episodes come to the same point again when they are given that log.
    """

    def __init__(self, engines: Mapping[str, Sampler], scorer: Scorer, repeats: bool) -> None:
        super().__init__(engines, scorer)
        self.repeats, self.log = repeats, list[Answer]()
        self._unsent: dict[int, tuple[Generate, Place, Resume]] = {}  # by name, until the next step
        self._whole: dict[int, _Whole] = {}  # by name, in the order that they ended
        self._pools: dict[int, tuple[list[Any], deque[tuple[int, Resume]]]] = {}  # results, and who waits

    def run(self, episode: Episode[T], check: Callable[[], None] = lambda: None) -> T:
        if self.repeats:  # the others stand still, since sharing the engine would change their draws
            return RolloutRunner(self.engines, self.scorer).run(episode, check)
        result = super().run(episode, check)
        self.interrupt()
        return result

    def clear_engines(self, check: Callable[[], None]) -> None:
        self.interrupt()
        self.finish(until=lambda: True)  # to raise any failure

    def interrupt(self) -> None:
        """Take every request out of the engines, to go on at the next step. A failure waits for `finish`."""
        try:
            drawn = {key: own for one in self.engines.values() for key, own in one.interrupt().items()}
            unsent, self._unsent = self._unsent, {}
            for key in list(self._generating):
                self._answer(key, drawn.get(key) or [_NOTHING])
            for *_, resume in unsent.values():  # so that the log has the order of all
                resume([_NOTHING])
        except Exception as error:
            self._failure = self._failure or error

    def replay(self, log: Iterable[Answer]) -> None:
        """Give the episodes the answers that an earlier process gave them. Their groups are scored again."""
        for name, self.version, samples in log:
            if samples is None and name in self._whole:
                self._score_group(name)
            elif samples is not None and name in self._unsent:
                self._unsent.pop(name)[2](self._stamped(samples))

    def take_turns(self, check: Callable[[], None]) -> None:
        """Give each episode that waits for the model its turn, so that its tools can work while a learner does."""
        self.poll()
        self._send()
        last = next(self._keys)
        self.finish(check, until=lambda: next(iter(self._generating), math.inf) > last and not self._whole)

    def call_beside(self, work: Callable[[], T]) -> T:
        """Do some work, on another thread if slow plain functions wait for this one and leave torch alone."""
        calls = self._waiting.to_run
        if not calls or self._waiting.all_quick or not torch_watch()():
            return work()
        release_idle_threads()
        with users_code(watched=False), ThreadPoolExecutor(1, "learning") as pool:
            working = pool.submit(work)
            while calls and not working.done():
                calls.popleft().run_here()
            return working.result()

    def _take(self, asked: Any, place: Place, resume: Resume) -> None:
        if isinstance(asked, _Part):
            name = derive_seed(asked.engine, len(asked.request.prompt_ids), *asked.request.seeds)
            while name in self._unsent:
                name += 1
            self._unsent[name] = asked, place, functools.partial(self._heard, name, resume)
        elif isinstance(asked, Generate):
            self._advance(_completed(asked), None, place, resume)
        elif isinstance(asked, Grade) and not asked.ahead:
            self._begin_scoring(asked, place, resume)
        elif isinstance(asked, Race):
            self._race(asked, place, resume)
        else:
            super()._take(asked, place, resume)

    def _send(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for one in unsent.values():
            super()._take(*one)

    def _step(self, beside: bool = False) -> None:
        self._send()
        super()._step(beside)

    def _heard(self, name: int, resume: Resume, samples: list[Sample]) -> None:
        if self.repeats:
            self.log.append(Answer(name, self.version, [replace(one, versions=None) for one in samples]))
        resume(samples)

    def _race(self, race: Race, place: Place, resume: Resume) -> None:
        results, waiting = self._pools.setdefault(race.pool, ([], deque()))
        waiting.append((len(race.episodes), resume))

        def arrive(result: Any) -> None:
            results.append(result)
            if len(results) == waiting[0][0]:
                first, results[:], (_, then) = results[:], [], waiting.popleft()
                if not waiting:
                    del self._pools[race.pool]
                then(first)

        for index, episode in enumerate(race.episodes):
            self._advance(episode, None, (*place, index), arrive)

    def _begin_scoring(self, grade: Grade, place: Place, resume: Resume) -> None:
        scorer = self.scorer.for_evaluation() if grade.evaluating else self.scorer
        judging = scorer.begin(grade.trajectories, grade.step) if scorer.overlapping else None

        def queue(_: object = None) -> None:
            name = grade.seed
            while name in self._whole:
                name += 1
            self._whole[name] = _Whole(grade, resume, judging)

        if judging and not self.repeats:
            self._waiting.add(judging, None, (place, queue))
        else:
            queue()

    def _score_early(self, names: list[str], grades: list[Grade]) -> None:
        for grade in grades:  # a call is of use only to a `score` of all its episodes
            super()._score_early(names, [grade])

    def _grade_or_step(self) -> None:
        if not (self.repeats and self.scorer.overlapping):
            if not self._whole:
                self._step()
            for name in list(self._whole):
                self._score_group(name)
        elif self._generating or self._unsent:
            self._step()
        elif self._whole:
            # No clock may decide between which two decoding steps a judge is heard, so all of those come first.
            (name, first), started = next(iter(self._whole.items())), time.perf_counter()
            has_ended = first.judging is None or wait([first.judging], POLL_SECONDS).done
            self.seconds["reward"] += time.perf_counter() - started
            if has_ended:
                self._score_group(name)

    def _score_group(self, name: int) -> None:
        grade, resume, judging = self._whole.pop(name)
        if judging:
            self.scorer.keep(judging.result(), grade.step)
        if self.repeats:
            self.log.append(Answer(name, self.version, None))
        self._score([(grade, resume)])


def _completed(asked: Generate) -> Episode[list[Sample]]:
    """Asks for samples, and then for the rest of each one for as long as it is interrupted."""
    request, told = asked.request, asked.on_drawn

    def whole(seed: int, begun: Sample) -> Episode[list[Sample]]:
        while begun.truncated and len(begun.token_ids) < request.max_tokens:
            on_drawn = told and functools.partial(_tell, told, begun.token_ids)
            rest = yield _Part(request.after(seed, begun.token_ids), asked.engine, asked.cancelled, on_drawn)
            if not rest:  # it was cancelled
                return []
            begun = begun.followed_by(rest[0])
        return [begun]

    while (samples := (yield _Part(**vars(asked)))) and not any(one.token_ids for one in samples):
        pass
    return [one for own in (yield list(map(whole, request.seeds, samples))) for one in own]


def _tell(listener: Callable[[list[int]], None], earlier: list[int], drawn: list[int]) -> None:
    listener(earlier + drawn)
