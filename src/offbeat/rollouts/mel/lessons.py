"""Decides which pairs are analysed, and what the kept lessons add to the loss."""

import itertools
import random
import statistics
from collections import Counter

from offbeat.records import Batch, Group
from offbeat.samples import TrainSample


def draw_pairs(group: Group, count: int, seed: int) -> list[tuple[int, int]]:
    """Draw up to `count` distinct (right, wrong) positions. A completion with no reward is neither."""
    scores = [(i, c.score) for i, c in enumerate(group.completions) if c.score.reward is not None]
    pairs = list(
        itertools.product([i for i, s in scores if s.correct], [i for i, s in scores if not s.correct])
    )
    return random.Random(seed).sample(pairs, min(count, len(pairs)))


def lesson_samples(batch: Batch, weight: float) -> list[TrainSample]:
    """Average over a lesson's tokens, then over its prompt's kept lessons, then over all the step's prompts.

    One kept lesson of 10 tokens, among 4 prompts, gives each token a weight of 1/40.
    """
    kept = [lesson for lesson in batch.lessons if lesson.verdict == "kept"]
    per_prompt = Counter(lesson.group for lesson in kept)
    counts = [len(lesson.token_ids) * per_prompt[lesson.group] * len(batch.groups) for lesson in kept]
    return [
        TrainSample(
            x.prompt_ids,
            x.token_ids,
            weight=weight / n,
            loss="nll",
            images=batch.groups[x.group].prompt.problem.images,
        )
        for x, n in zip(kept, counts, strict=True)
    ]


def lesson_metrics(batch: Batch, kept_logprobs: list[list[float]]) -> dict[str, float | None]:
    written = [lesson for lesson in batch.lessons if lesson.token_ids]
    groups = [batch.groups[lesson.group] for lesson in written]
    shares: dict[str, list[float]] = {
        "kept_fraction": [lesson.verdict == "kept" for lesson in written],
        "leak_fraction": [lesson.leaks for lesson in written],
        "plain_pass_rate": [statistics.fmean(c.score.correct for c in group.completions) for group in groups],
        "replay_pass_rate": [x.replay_correct for x in written if x.replay_correct is not None],
        "control_pass_rate": [x.control_correct for x in written if x.control_correct is not None],
        "nll": [-statistics.fmean(logprobs) for logprobs in kept_logprobs],
    }
    return {
        "mel/candidates": len(written),
        "mel/too_long": sum(lesson.verdict == "too_long" for lesson in batch.lessons),
    } | {f"mel/{name}": statistics.fmean(values) if values else None for name, values in shares.items()}


def time_share(
    batch: Batch, samples: list[TrainSample], lessons: list[TrainSample], learning: float
) -> float:
    """Estimate MEL's share of a step. Lessons share the learner's passes, so that time is split by tokens."""
    lesson_tokens = sum(len(one.prompt_ids) + len(one.token_ids) for one in lessons)
    others = sum(len(one.token_ids) for one in samples) + sum(
        map(len, {tuple(s.prompt_ids) for s in samples})
    )
    mel = batch.mel_seconds + learning * lesson_tokens / max(lesson_tokens + others, 1)
    return mel / (batch.seconds + batch.mel_seconds + learning)
