"""Sampled batches wait for their step on disk, so that memory does not grow with staleness."""

import dataclasses
from pathlib import Path
from typing import Any

import msgspec

from offbeat.records import Batch, Group, Problem, Prompt
from offbeat.runs import picture_files
from offbeat.runs.files import link_or_copy, read_lines, remove, write_lines
from offbeat.runs.rows import SINGLE_TURN_VERSION, version_of
from offbeat.runs.run import step_file


class BatchQueue:
    def __init__(self, folder: Path, step: int = 0, saved: Path | None = None) -> None:
        """`saved` is a checkpoint's copy of the queue at `step`."""
        self.folder, self.pictures = folder, folder.parent / picture_files.FOLDER
        remove(folder)
        files = list(saved.glob("*.jsonl")) if saved else []
        for file in files:
            link_or_copy(file, folder / file.name)
        self.first_unsampled = step + len(files)

    def put(self, batch: Batch) -> None:
        for group in batch.groups:  # the data may have moved by the time that a resumed run needs them
            for picture in group.prompt.problem.images:
                picture_files.store(picture, self.pictures)
        write_lines(step_file(self.folder, batch.step), [_to_plain(batch)])
        self.first_unsampled = batch.step + 1

    def get(self, step: int) -> Batch:
        (plain,) = read_lines(step_file(self.folder, step))
        for group in plain["groups"]:
            for picture in group["prompt"]["problem"].get("images", ()):
                picture["path"] = str(self.pictures / picture["path"])
        _rename_in_samples(plain, "likeliest", "top_logprobs")
        return msgspec.convert(plain, Batch)

    def done(self, step: int) -> None:
        step_file(self.folder, step).unlink()

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.jsonl"))


def _rename_in_samples(plain: dict[str, Any], old: str, new: str) -> None:
    for completion in (one for group in plain["groups"] for one in group["completions"]):
        for row in (completion, *(completion.get("transcript") or {}).get("other_rows", ())):
            row["sample"][new] = row["sample"].pop(old, None)


def _to_plain(batch: Batch) -> dict[str, Any]:
    # Once a batch is scored, nothing reads its problems' raw columns, which may hold anything.
    groups = [
        Group(
            Prompt(
                Problem(p.prompt, p.answer, origin=p.origin, source=p.source, images=images), group.prompt.ids
            ),
            group.completions,
        )
        for group in batch.groups
        for p in [group.prompt.problem]
        for images in [tuple(dataclasses.replace(one, path=one.file_name, data=b"") for one in p.images)]
    ]
    plain = msgspec.to_builtins(dataclasses.replace(batch, groups=groups), enc_hook=str)
    _rename_in_samples(plain, "top_logprobs", "likeliest")
    for problem in (group["prompt"]["problem"] for group in plain["groups"]):
        if problem["source"] is None:
            del problem["source"]
        if not problem["images"]:
            del problem["images"]
    completions = [one for group in plain["groups"] for one in group["completions"]]
    for completion in completions:
        del completion["score"]["failed"]  # the reward already allows for it
    version = max(version_of(group, completion) for group in groups for completion in group.completions)
    if version > SINGLE_TURN_VERSION:
        return {"format_version": version} | plain
    for completion in completions:
        del completion["transcript"], completion["sample"]["candidates"], completion["sample"]["likeliest"]
        if completion["sample"]["loss_mask"] is None:
            del completion["sample"]["loss_mask"]
    return plain
