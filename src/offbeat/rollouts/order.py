"""Decides which problems each step takes."""

import functools
import heapq
import itertools
import random
from collections.abc import Iterator, Sequence

from offbeat.config import Config
from offbeat.config.sources import is_generator
from offbeat.data.prompts import Prompts
from offbeat.records import Prompt
from offbeat.seeds import derive_seed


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

    def of_step(self, step: int) -> list[int]:
        size = self.config.rollout.prompts
        positions = range(step * size, (step + 1) * size)
        if len(self._names) == 1:
            return [self._problem(self._names[0], position) for position in positions]
        self._taken += itertools.islice(self._turns, max(positions.stop - len(self._taken), 0))
        return [
            self._problem(self._names[index], count)
            for index, count in self._taken[positions.start : positions.stop]
        ]

    def _problem(self, name: str | None, position: int) -> int:
        own, seed = self.sources[name], derive_seed(self.config.seed, name) if name else self.config.seed
        if is_generator(self.config.data.sources.get(name)) and position < len(own):
            return own[position]
        return own[problems_for(position, 1, len(own), seed)[0]]
