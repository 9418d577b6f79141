"""Decides which problems each step takes."""

import functools
import heapq
import itertools
import random
from collections.abc import Iterator, Sequence

from offbeat.config import Config
from offbeat.config.sources import is_generator
from offbeat.data.prompts import Prompts
from offbeat.methods.method import State
from offbeat.records import Group, Prompt
from offbeat.seeds import derive_seed

_LEAST_KEPT = 0.05  # so that a prompt which has come within the model's reach is found again


def problems_for(step: int, per_step: int, problems: int, seed: int) -> list[int]:
    """Give a step the indices of the next problems in a stream that is reshuffled every epoch."""
    places = (divmod(position, problems) for position in range(step * per_step, (step + 1) * per_step))
    return [_epoch_order(epoch, problems, seed)[place] for epoch, place in places]


@functools.lru_cache(maxsize=64)  # two for each source of a mix
def _epoch_order(epoch: int, problems: int, seed: int) -> list[int]:
    order = list(range(problems))
    random.Random(derive_seed(seed, "epoch", epoch)).shuffle(order)
    return order


def turns(weights: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Yield whose turn it is, and how many it has had. Weights 3 and 1 take turns as 0 0 1 0, over and over."""

    def own(index: int) -> Iterator[tuple[float, int, int]]:
        return (((count + 0.5) / weights[index], index, count) for count in itertools.count())

    return ((index, count) for _, index, count in heapq.merge(*map(own, range(len(weights)))))


def skip_probability(streak: int) -> float:
    """After 0, 1, 2 and 3 groups in a row with equal rewards, a prompt is skipped 0, 1/2, 3/4 and 7/8 of the time."""
    return 1 - max(0.5**streak, _LEAST_KEPT)


class PromptFilter:
    """This is what `data.order: signal` remembers of the groups so far. It keeps that in a method's state."""

    def __init__(self, state: State) -> None:
        # These count each problem's latest groups with equal rewards, and each source's skipped prompts.
        self.streaks: dict[str, int] = state.setdefault("streaks", {})
        self.skipped: dict[str, int] = state.setdefault("skipped", {})

    @property
    def total(self) -> int:
        return sum(self.skipped.values())

    def count(self, problem: int, group: Group) -> None:
        if group.has_signal:
            self.streaks.pop(str(problem), None)
        elif sum(reward is not None for reward in group.rewards) > 1:  # a reward that failed says nothing
            self.streaks[str(problem)] = self.streaks.get(str(problem), 0) + 1


class Order:
    """Each source has epochs of its own, and a generator's problems keep their order."""

    def __init__(self, config: Config, prompts: Sequence[Prompt]) -> None:
        self.config = config
        self.sources: dict[str | None, list[int]] = {}  # the indices of each one's prompts
        # Going through `Prompts` would tokenise them all.
        problems = prompts.problems if isinstance(prompts, Prompts) else [one.problem for one in prompts]
        for index, problem in enumerate(problems):
            self.sources.setdefault(problem.source, []).append(index)
        self._names = list(self.sources)
        self._turns = turns([config.data.mix[name].weight if name else 1 for name in self._names])
        self._taken: list[tuple[int, int]] = []

    def of_step(self, step: int, skipper: PromptFilter | None = None) -> list[int]:
        """List a step's problems. Those that `skipper` passes over are added to its count."""
        size = self.config.rollout.prompts
        positions = range(step * size, (step + 1) * size)
        if len(self._names) == 1:
            places = [(self._names[0], position) for position in positions]
        else:
            self._taken += itertools.islice(self._turns, max(positions.stop - len(self._taken), 0))
            places = [(self._names[i], count) for i, count in self._taken[positions.start : positions.stop]]
        return [self._next_kept(*place, skipper) if skipper else self._problem(*place) for place in places]

    def _next_kept(self, name: str | None, count: int, skipper: PromptFilter) -> int:
        while True:
            skipped = skipper.skipped.get(name or "", 0)
            problem = self._problem(name, count + skipped)
            draw = random.Random(derive_seed(self.config.seed, "skip", name or "", count + skipped)).random()
            if draw >= skip_probability(skipper.streaks.get(str(problem), 0)):
                return problem
            skipper.skipped[name or ""] = skipped + 1

    def _problem(self, name: str | None, position: int) -> int:
        own, seed = self.sources[name], derive_seed(self.config.seed, name) if name else self.config.seed
        if is_generator(self.config.data.sources.get(name)) and position < len(own):
            return own[position]
        return own[problems_for(position, 1, len(own), seed)[0]]
