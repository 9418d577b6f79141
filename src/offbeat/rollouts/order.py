"""Decides which problems each step takes."""

import functools
import random

from offbeat.seeds import derive_seed


def problems_for(step: int, per_step: int, problems: int, seed: int) -> list[int]:
    """Give a step the indices of the next problems in a stream that is reshuffled every epoch."""
    places = (divmod(position, problems) for position in range(step * per_step, (step + 1) * per_step))
    return [_epoch_order(epoch, problems, seed)[place] for epoch, place in places]


@functools.lru_cache(maxsize=2)
def _epoch_order(epoch: int, problems: int, seed: int) -> list[int]:
    order = list(range(problems))
    random.Random(derive_seed(seed, "epoch", epoch)).shuffle(order)
    return order
