"""Measures how well a model predicts given answers, which is the score of a supervised run."""

import math
import statistics
from collections.abc import Sequence

from offbeat.samples import TrainSample, written


def held_out_loss(samples: Sequence[TrainSample], logprobs: Sequence[Sequence[float]]) -> float | None:
    """Return the mean −logp of the answers' tokens: 2 for the log-probs [−1] and [−2, −3]."""
    own = (written(row, sample.loss_mask) for sample, row in zip(samples, logprobs, strict=True))
    loss = -statistics.fmean(logprob for row in own for logprob in row)
    return loss if math.isfinite(loss) else None
