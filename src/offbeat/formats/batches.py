"""Defines the line in which a sampled batch waits for its step."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from offbeat.formats import lines, upgrades
from offbeat.records import Batch, Group, Message, Problem
from offbeat.samples import Picture


class StoredPicture(TypedDict):
    digest: str
    size: tuple[int, int]
    format: str


class StoredGroup(TypedDict):
    prompt: str | list[Message]
    answer: str | None
    source: str | None
    origin: str
    images: list[StoredPicture]
    rollouts: list[lines.Rollout]  # with `rewards` even if there is only one


class StoredBatch(TypedDict):
    format_version: int
    step: int
    version: int
    metrics: dict[str, Any]
    extras: dict[str, Any]
    groups: list[StoredGroup]


def _stored(picture: Picture) -> StoredPicture:
    return StoredPicture(digest=picture.digest, size=picture.size, format=picture.format)


def _with_pictures(rollout: lines.Rollout, change: Callable[[Any], Any]) -> lines.Rollout:
    return (
        rollout | {"tool_images": list(map(change, rollout["tool_images"]))}
        if "tool_images" in rollout
        else rollout
    )


def to_line(batch: Batch) -> StoredBatch:
    groups = [
        StoredGroup(
            prompt=problem.prompt,
            answer=problem.answer,
            source=problem.source,
            origin=problem.origin,
            images=list(map(_stored, problem.images)),
            rollouts=[
                _with_pictures(lines.to_rollout(x, batch.version), _stored) | {"rewards": dict(x.score.parts)}
                for x in group.trajectories
            ],
        )
        for group in batch.groups
        for problem in [group.problem]
    ]
    return StoredBatch(
        format_version=lines.VERSION,
        step=batch.step,
        version=batch.version,
        metrics=batch.metrics,
        extras=batch.extras,
        groups=groups,
    )


def from_line(line: dict[str, Any], pictures: Path) -> Batch:
    """Read a line of any version. `pictures` is the folder that holds a copy of each picture."""

    def picture(stored: StoredPicture) -> Picture:
        stored = msgspec.convert(stored, StoredPicture)
        return Picture(**stored, path=str(pictures / Picture(**stored).file_name))

    def group(stored: StoredGroup) -> Group:
        place: dict[str, Any] = {"origin": stored["origin"], "source": stored["source"]}
        images = tuple(map(picture, stored["images"]))
        problem = Problem(stored["prompt"], stored["answer"], images=images, **place)
        return Group(
            problem,
            [
                lines.from_rollout(_with_pictures(one, picture), problem, batch["version"])
                for one in stored["rollouts"]
            ],
        )

    batch = msgspec.convert(upgrades.batch(line), StoredBatch)
    groups = list(map(group, batch["groups"]))
    return Batch(batch["step"], batch["version"], groups, batch["metrics"], batch["extras"])
