"""Decides which pairs are analysed, what the kept lessons add to the loss, and what is logged of them."""

import itertools
import random
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from offbeat.formats.lines import images_of
from offbeat.records import Batch, Group, as_text
from offbeat.samples import TrainSample


@dataclass(frozen=True, slots=True)
class Lesson:
    """A lesson is the analysis of one right and one wrong completion, and how its replay went.

    A waiting batch stores these fields by name.
    """

    group: int
    right: int  # positions in the group
    wrong: int
    verdict: str  # kept | failed_replay | leaked | empty | too_long
    prompt_ids: list[int] = field(default_factory=list)  # the analysis prompt
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    leaks: bool = False
    replay: str | None = None
    replay_correct: bool | None = None
    control_correct: bool | None = None  # the replay with another problem's lesson


def lessons_of(batch: Batch) -> list[Lesson]:
    return msgspec.convert(batch.extras.get("lessons", []), list[Lesson])


def draw_pairs(group: Group, count: int, seed: int) -> list[tuple[int, int]]:
    """Draw up to `count` distinct (right, wrong) positions. A completion with no reward is neither."""
    scores = [(i, c.score) for i, c in enumerate(group.trajectories) if c.score.reward is not None]
    pairs = list(
        itertools.product([i for i, s in scores if s.correct], [i for i, s in scores if not s.correct])
    )
    return random.Random(seed).sample(pairs, min(count, len(pairs)))


def lesson_samples(batch: Batch, weight: float) -> list[TrainSample]:
    """Average over a lesson's tokens, then over its prompt's kept lessons, then over all the step's prompts.

    One kept lesson of 10 tokens, among 4 prompts, gives each token a weight of 1/40.
    """
    kept = [lesson for lesson in lessons_of(batch) if lesson.verdict == "kept"]
    per_prompt = Counter(lesson.group for lesson in kept)
    counts = [len(lesson.token_ids) * per_prompt[lesson.group] * len(batch.groups) for lesson in kept]
    return [
        TrainSample(
            x.prompt_ids,
            x.token_ids,
            weight=weight / n,
            loss="nll",
            images=batch.groups[x.group].problem.images,
        )
        for x, n in zip(kept, counts, strict=True)
    ]


def lesson_metrics(batch: Batch, kept_logprobs: list[list[float]]) -> dict[str, float | None]:
    lessons = lessons_of(batch)
    written = [lesson for lesson in lessons if lesson.token_ids]
    groups = [batch.groups[lesson.group] for lesson in written]
    shares: dict[str, list[float]] = {
        "kept_fraction": [lesson.verdict == "kept" for lesson in written],
        "leak_fraction": [lesson.leaks for lesson in written],
        "plain_pass_rate": [
            statistics.fmean(c.score.correct for c in group.trajectories) for group in groups
        ],
        "replay_pass_rate": [x.replay_correct for x in written if x.replay_correct is not None],
        "control_pass_rate": [x.control_correct for x in written if x.control_correct is not None],
        "nll": [-statistics.fmean(logprobs) for logprobs in kept_logprobs],
    }
    return {
        "mel/candidates": len(written),
        "mel/too_long": sum(lesson.verdict == "too_long" for lesson in lessons),
    } | {f"mel/{name}": statistics.fmean(values) if values else None for name, values in shares.items()}


def time_share(
    batch: Batch, samples: list[TrainSample], lessons: list[TrainSample], learning: float
) -> float:
    """Estimate MEL's share of a step. Lessons share the learner's passes, so that time is split by tokens."""
    lesson_tokens = sum(len(one.prompt_ids) + len(one.token_ids) for one in lessons)
    others = sum(len(one.token_ids) for one in samples) + sum(
        map(len, {tuple(s.prompt_ids) for s in samples})
    )
    writing, sampling = batch.extras["lesson_seconds"], batch.extras["sampling_seconds"]
    return (writing + learning * lesson_tokens / max(lesson_tokens + others, 1)) / (
        sampling + writing + learning
    )


def lesson_lines(batch: Batch) -> Iterator[dict[str, Any]]:
    for lesson in lessons_of(batch):
        group = batch.groups[lesson.group]
        yield {
            "step": batch.step,
            "version": batch.version,
            "group": lesson.group,
            "prompt": group.problem.prompt,
            **images_of(group.problem),
            "answer": group.problem.answer,
            "right": as_text(group.trajectories[lesson.right]),
            "wrong": as_text(group.trajectories[lesson.wrong]),
            "lesson": lesson.text,
            **{key: getattr(lesson, key) for key in ("leaks", "replay", "replay_correct", "control_correct")},
            "verdict": lesson.verdict,
        }
