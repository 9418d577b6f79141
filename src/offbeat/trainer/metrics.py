"""What the learning half of a step reports. docs/metrics.md defines every key."""

import math
import random
import statistics
from collections.abc import Sequence
from typing import Any

from offbeat.config import Config
from offbeat.learner import ReferenceStats, Update
from offbeat.records import Batch, TrainSample
from offbeat.seeds import derive_seed


def watched_completions(batch: Batch, config: Config) -> list[TrainSample]:
    """The seeded share of a step's completions on which `kl` and `entropy` are measured."""
    everything = [(group.prompt, c.sample) for group in batch.groups for c in group.completions]
    draws = random.Random(derive_seed(config.seed, "watched", batch.step))
    return [
        TrainSample(prompt.ids, sample.token_ids, sample.logprobs, temperature=config.rollout.temperature)
        for prompt, sample in draws.sample(everything, math.ceil(config.log.kl_share * len(everything)))
    ]


def update_metrics(update: Update, targets: Sequence[TrainSample]) -> dict[str, Any]:
    with_advantage = sum(len(target.token_ids) for target in targets if target.advantage)
    return {
        "loss": update.loss if math.isfinite(update.loss) else None,
        "grad_norm": update.grad_norm if math.isfinite(update.grad_norm) else None,
        "lr": update.lr,
        "clip_fraction": update.clipped_tokens / max(with_advantage, 1),
        "skipped": int(not update.finite),
    }


def drift_metrics(drift: Sequence[ReferenceStats]) -> dict[str, float]:
    if not drift:
        return {}
    kl = statistics.fmean(value for target in drift for value in target.kl)
    entropy = statistics.fmean(value for target in drift for value in target.entropy)
    return {"kl": max(kl, 0.0), "entropy": entropy}  # rounding can leave a KL just under 0


def sampler_gap(targets: Sequence[TrainSample], logprobs: Sequence[Sequence[float]]) -> float | None:
    gaps = [
        abs(new - old)
        for target, scored in zip(targets, logprobs, strict=True)
        if target.old_logprobs
        for new, old in zip(scored, target.old_logprobs, strict=True)
    ]
    return statistics.fmean(gaps) if gaps else None


def mel_time_share(
    batch: Batch, targets: Sequence[TrainSample], lessons: Sequence[TrainSample], learning: float
) -> float:
    """Analyses and replays are timed. Lessons share the learner's passes, so that time is split by tokens."""
    lesson_tokens = sum(len(t.prompt_ids) + len(t.token_ids) for t in lessons)
    other_tokens = sum(len(t.token_ids) for t in targets) + sum(
        map(len, {tuple(t.prompt_ids) for t in targets})
    )
    mel = batch.mel_seconds + learning * lesson_tokens / max(lesson_tokens + other_tokens, 1)
    return mel / (batch.seconds + batch.mel_seconds + learning)
