"""Decides which weights sample which step. Version v is the weights after v steps."""

from offbeat.config import Schedule


def version_for(step: int, schedule: Schedule) -> int:
    """Name the version that samples a step. Interval 2 and offset 1 give 0 0 0 2 2 4 4 for steps 0 to 6."""
    if schedule.offline or step < schedule.sync_offset:
        return 0
    return schedule.sync_interval * ((step - schedule.sync_offset) // schedule.sync_interval)


def steps_to_sample(version: int, first_unsampled: int, steps: int, schedule: Schedule) -> range:
    """List the steps whose batches must be sampled now, before the weights move on from `version`.

    In an extended run that includes steps whose own version is gone: they sync afresh.
    """
    end = first_unsampled
    while end < steps and version_for(end, schedule) <= version:
        end += 1
    return range(first_unsampled, end)
