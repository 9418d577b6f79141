"""Holds sampled batches until their steps."""

from pathlib import Path

from offbeat.formats.batches import from_line, to_line
from offbeat.records import Batch
from offbeat.runs import picture_files
from offbeat.runs.files import link_or_copy, read_lines, remove, write_lines
from offbeat.runs.run import step_file

_IN_MEMORY = 2048  # completions, beside those of the next batch


class Buffer:
    """A buffer takes batches in the order of their steps, and gives them back in that order.

    The nearest wait in memory and the rest on disk, so that memory does not grow with staleness.
    """

    def __init__(self, folder: Path, step: int = 0, saved: Path | None = None) -> None:
        """`saved` is a checkpoint's copy of the batches that waited at `step`."""
        self.folder, self.pictures = folder, folder.parent / picture_files.FOLDER
        self._held: dict[int, Batch] = {}
        remove(folder)
        files = list(saved.glob("*.jsonl")) if saved else []
        for file in files:
            link_or_copy(file, folder / file.name)
        self.first_unsampled = step + len(files)

    def put(self, batch: Batch) -> None:
        if sum(len(group.trajectories) for held in self._held.values() for group in held.groups) < _IN_MEMORY:
            self._held[batch.step] = batch
        else:
            self._write(batch)
        self.first_unsampled = batch.step + 1

    def get(self, step: int) -> Batch:
        if step in self._held:
            return self._held[step]
        (line,) = read_lines(step_file(self.folder, step))
        return from_line(line, self.pictures)

    def done(self, step: int) -> None:
        self._held.pop(step, None)
        step_file(self.folder, step).unlink(missing_ok=True)

    def files(self) -> list[Path]:
        """Put every waiting batch on disk, for a checkpoint, and list the files."""
        for batch in self._held.values():
            if not step_file(self.folder, batch.step).exists():
                self._write(batch)
        return sorted(self.folder.glob("[0-9]*.jsonl"))

    def _write(self, batch: Batch) -> None:
        for group in batch.groups:  # the data may have moved by the time that a resumed run needs them
            for picture in {
                *group.problem.images,
                *(x for one in group.trajectories for x in one.first.images),
            }:
                picture_files.store(picture, self.pictures)
        write_lines(step_file(self.folder, batch.step), [to_line(batch)])
