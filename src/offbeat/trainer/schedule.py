"""Which weights sample which step, and on which prompts. Version v is the weights after v steps."""

import functools
import random

from offbeat.config import Schedule
from offbeat.seeds import derive_seed


def version_for(step: int, schedule: Schedule) -> int:
    """Interval 2 and offset 1 give 0 0 0 2 2 4 4 for steps 0 to 6."""
    if schedule.offline or step < schedule.sync_offset:
        return 0
    return schedule.sync_interval * ((step - schedule.sync_offset) // schedule.sync_interval)


def steps_to_sample(version: int, first_unsampled: int, steps: int, schedule: Schedule) -> range:
    """The steps whose batches must be sampled now, before the weights move on from `version`.

    In an extended run that includes steps whose own version is gone: they sync afresh.
    """
    end = first_unsampled
    while end < steps and version_for(end, schedule) <= version:
        end += 1
    return range(first_unsampled, end)


def problems_for(step: int, per_step: int, problems: int, seed: int) -> list[int]:
    """Indices of a step's problems: the next ones of a stream that is reshuffled every epoch."""
    places = (divmod(position, problems) for position in range(step * per_step, (step + 1) * per_step))
    return [_epoch_order(epoch, problems, seed)[place] for epoch, place in places]


@functools.lru_cache(maxsize=2)
def _epoch_order(epoch: int, problems: int, seed: int) -> list[int]:
    order = list(range(problems))
    random.Random(derive_seed(seed, "epoch", epoch)).shuffle(order)
    return order
