"""Turns batches into updates and their metrics. docs/metrics.md defines every key."""

import dataclasses
import itertools
import math
import random
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import Any

from offbeat.config import Config
from offbeat.learner import Learner, LossOutput, ReferenceStats, StepOutput, learning_rate
from offbeat.methods import Method
from offbeat.records import Batch
from offbeat.samples import TrainSample, written
from offbeat.seeds import derive_seed


def learn(batch: Batch, learner: Learner, method: Method, config: Config) -> dict[str, Any]:
    started, samples, subset = time.perf_counter(), method.credit(batch, learner), kl_subset(batch, config)
    stats = learner.reference_stats(subset) if subset else []
    update = learner.forward_backward(samples, method.objective.loss)
    scored = list(zip(samples, update.logprobs, strict=True))
    own = method.measure(batch, scored, learner, time.perf_counter() - started)
    step = learner.optim_step(lr := learning_rate(batch.step, config.steps, config.optim))

    metrics = {"step": batch.step} | batch.metrics | update_metrics(update, step, lr, samples)
    metrics |= {"staleness": batch.step - batch.version} | reference_metrics(subset, stats)
    logprobs = update.logprobs + [one.logprobs for one in stats]
    if batch.step == batch.version:
        metrics["sampler_gap"] = sampler_gap(samples + subset, logprobs)
    elif config.schedule.max_staleness:
        gap = sampler_gap([_drawn_by(batch.step, one) for one in samples + subset], logprobs)
        metrics |= {} if gap is None else {"sampler_gap": gap}
    if config.schedule.is_auto:
        metrics["sampler_drift"] = None if step.skipped else sampler_gap(samples, update.logprobs)
    return metrics | own | {"seconds/learning": time.perf_counter() - started}


def learn_again(batches: Iterable[Batch], learner: Learner, method: Method, config: Config) -> int:
    """Make an update from each batch of groups that have been used before, and count the updates."""
    updates = 0
    for batch in batches:
        learner.forward_backward(method.credit(batch, learner), method.objective.loss)
        updates += not learner.optim_step(learning_rate(batch.step, config.steps, config.optim)).skipped
    return updates


def kl_subset(batch: Batch, config: Config) -> list[TrainSample]:
    """Draw the seeded share of a step's completions on which `kl` and `entropy` are measured."""
    everything = [one for group in batch.groups for one in group.trajectories]
    draws = random.Random(derive_seed(config.seed, "watched", batch.step))
    return [
        segment.train_sample(temperature=config.rollout.temperature, top_logprobs=None)
        for one in draws.sample(everything, math.ceil(config.log.kl_share * len(everything)))
        for segment in one.written
    ]


def update_metrics(
    update: LossOutput, step: StepOutput, lr: float, samples: Sequence[TrainSample]
) -> dict[str, Any]:
    with_advantage = sum(map(_tokens_with_advantage, samples))
    return {
        "loss": update.loss if math.isfinite(update.loss) else None,
        "grad_norm": step.grad_norm if math.isfinite(step.grad_norm) else None,
        "lr": lr,
        "clip_fraction": update.clipped_tokens / max(with_advantage, 1),
        "skipped": int(step.skipped),
        "updates": int(not step.skipped),
    }


def _tokens_with_advantage(one: TrainSample) -> int:
    if isinstance(one.advantage, list) and not one.teacher_logprobs:
        return sum(map(bool, written(one.advantage, one.loss_mask)))
    return len(written(one.token_ids, one.loss_mask)) if one.advantage or one.teacher_logprobs else 0


def reference_metrics(samples: Sequence[TrainSample], stats: Sequence[ReferenceStats]) -> dict[str, float]:
    kl, entropy = _mean(samples, [one.kl for one in stats]), _mean(samples, [one.entropy for one in stats])
    # Rounding can leave a KL just under 0.
    return {} if kl is None or entropy is None else {"kl": max(kl, 0.0), "entropy": entropy}


def sampler_gap(samples: Sequence[TrainSample], logprobs: Sequence[Sequence[float]]) -> float | None:
    pairs = [(sample, new) for sample, new in zip(samples, logprobs, strict=True) if sample.old_logprobs]
    gaps = [[abs(a - b) for a, b in zip(new, s.old_logprobs or (), strict=True)] for s, new in pairs]
    return _mean([sample for sample, _ in pairs], gaps)


def _drawn_by(version: int, sample: TrainSample) -> TrainSample:
    """Mask out the tokens that other weights drew."""
    pairs = zip(sample.versions or (), sample.loss_mask or itertools.repeat(True), strict=False)
    return dataclasses.replace(sample, loss_mask=[own and drawn == version for drawn, own in pairs])


def _mean(samples: Sequence[TrainSample], per_token: Sequence[Sequence[float]]) -> float | None:
    """Average over the tokens that the model wrote."""
    values = [x for s, row in zip(samples, per_token, strict=True) for x in written(row, s.loss_mask)]
    return statistics.fmean(values) if values else None
