"""Batches that are sampled and wait for their step. They wait on disk, so memory does not grow with staleness."""

from pathlib import Path
from typing import Any

from offbeat.records import Batch, Completion, Group, Lesson, Problem, Prompt, Sample, Score
from offbeat.runs.files import link_or_copy, read_lines, remove, write_lines
from offbeat.runs.run import step_file


class BatchQueue:
    def __init__(self, folder: Path, step: int = 0, saved: Path | None = None) -> None:
        """`saved` is a checkpoint's copy of the queue at `step`."""
        self.folder = folder
        remove(folder)
        files = list(saved.glob("*.jsonl")) if saved else []
        for file in files:
            link_or_copy(file, folder / file.name)
        self.first_unsampled = step + len(files)

    def put(self, batch: Batch) -> None:
        write_lines(step_file(self.folder, batch.step), [_to_plain(batch)])
        self.first_unsampled = batch.step + 1

    def get(self, step: int) -> Batch:
        (plain,) = read_lines(step_file(self.folder, step))
        return _from_plain(plain)

    def done(self, step: int) -> None:
        step_file(self.folder, step).unlink()

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.jsonl"))


def _to_plain(value: Any) -> Any:
    if isinstance(value, Problem):  # once it is scored, nothing reads the raw columns
        return {"prompt": value.prompt, "answer": value.answer, "origin": value.origin}
    if isinstance(value, Batch | Group | Prompt | Completion | Sample | Score | Lesson):
        return {name: _to_plain(getattr(value, name)) for name in value.__dataclass_fields__}
    if isinstance(value, list) and value and isinstance(value[0], Group | Completion | Lesson):
        return [_to_plain(item) for item in value]
    return value


def _from_plain(plain: dict[str, Any]) -> Batch:
    groups = [
        Group(
            Prompt(Problem(**group["prompt"]["problem"]), group["prompt"]["ids"]),
            [Completion(Sample(**c["sample"]), c["text"], Score(**c["score"])) for c in group["completions"]],
        )
        for group in plain["groups"]
    ]
    plain.update(groups=groups, lessons=[Lesson(**lesson) for lesson in plain["lessons"]])
    return Batch(**plain)
