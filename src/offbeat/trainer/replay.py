"""Keeps the groups that `schedule.reuse` learns from again."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offbeat.formats.batches import StoredBatch, from_line, to_line
from offbeat.records import Batch, Group

LONGEST_WAIT = 8  # steps, after which the mask would remove most of what a group has to teach
ENOUGH = 8  # different problems, so that no lucky answer decides an update


def update_size(fresh: int, prompts: int) -> int:
    """Say how many groups a further update takes: as many as the step's own did, but enough, or a whole batch.

    >>> update_size(2, prompts=32), update_size(20, prompts=32), update_size(2, prompts=4)
    (8, 20, 4)
    """
    return max(fresh, min(ENOUGH, prompts))


class Kept(NamedTuple):
    group: Group
    step: int  # at which it was first learned from
    version: int  # of the weights that sampled it
    uses: int


class Replay:
    """Groups wait in a line here, and go to its back after each use until they have had their last.

    They wait until there are enough for an update. Extra updates on the one or two groups of a hard batch that have a
    signal would have the model learn those answers by heart.
    """

    def __init__(self, kept: Sequence[Kept] = ()) -> None:
        self.kept = list(kept)

    def add(self, batch: Batch, groups: Sequence[Group]) -> None:
        """Take the groups of a step's batch that have something to teach, and have been used once."""
        self.kept = [one for one in self.kept if batch.step - one.step < LONGEST_WAIT]
        self.kept += [Kept(group, batch.step, batch.version, uses=1) for group in groups]

    def batches(self, step: int, size: int, reuse: int) -> Iterator[Batch]:
        """Yield at most `reuse` − 1 batches of `size` groups. At size 2 and reuse 3, groups a b c give ab and ca."""
        for _ in range(reuse - 1):
            if len(self.kept) < size:
                return
            taken, rest = self.kept[:size], self.kept[size:]
            self.kept = rest + [one._replace(uses=one.uses + 1) for one in taken if one.uses + 1 < reuse]
            yield Batch(step, min(one.version for one in taken), [one.group for one in taken])

    def to_lines(self) -> list[StoredBatch]:
        """Store each group as a batch of its own. Its pictures are in the run's folder, for its logged rollouts."""
        batches = (Batch(one.step, one.version, [one.group], extras={"uses": one.uses}) for one in self.kept)
        return list(map(to_line, batches))

    @classmethod
    def from_lines(cls, lines: Sequence[dict[str, Any]], pictures: Path) -> "Replay":
        batches = (from_line(line, pictures) for line in lines)
        return cls([Kept(one.groups[0], one.step, one.version, one.extras["uses"]) for one in batches])
