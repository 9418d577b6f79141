"""These kernels work on rows of logits, one row a task, without a second array of their size."""

import numpy as np

from offbeat.kernels.launch import inline, kernel
from offbeat.kernels.simd import Array, exp, f32, larger, like, to_bits, wide

SPAN = 512  # logits that share one partial sum


@inline
def _largest(row: Array) -> tuple[f32, bool]:
    """Find the largest logit, and whether any is NaN or +∞. Fast arithmetic hides those, so their bits tell."""
    top, bad = f32(-np.inf), np.int32(0)
    for j in range(len(row)):
        top, bits = larger(top, wide(row[j])), to_bits(wide(row[j]))
        bad = np.int32(bad | (np.int32(bits & 0x7FFFFFFF) > 0x7F800000))
    return top, bad != 0 or to_bits(top) & 0x7FFFFFFF == 0x7F800000


@inline
def _sum_exp(row: Array, top: f32, scale: f32) -> f32:
    total = f32(0)
    for j in range(len(row)):
        total += exp((wide(row[j]) - top) * scale)
    return total


@inline
def _first_reaching(weights: Array, target: float) -> tuple[int, float]:
    """Find where a running sum reaches the target, and what was left of it there. It never picks a weight of 0."""
    found, left = 0, target
    for j in range(len(weights)):
        if weights[j] > 0:
            found, left, target = j, target, target - weights[j]
            if target <= 0:
                break
    return found, left


@kernel
def draw(
    task: int, thread: int, logits: Array, settings: tuple, scratch: tuple, tokens: Array, logprobs: Array
) -> None:
    """Invert the CDF as `inference.sampling.draw` does: first over spans of logits, then inside one."""
    row, sums, temperature = logits[task], scratch[0][thread], settings[0][task]
    top, bad = _largest(row)
    scale, total, token = f32(1) / temperature if temperature > 0 else f32(1), 0.0, 0
    for span in range(len(sums)):
        sums[span] = _sum_exp(row[span * SPAN : (span + 1) * SPAN], top, scale)
        total += sums[span]
    if temperature > 0:
        span, left = _first_reaching(sums, settings[1][task] * total)
        inside, weights = row[span * SPAN : (span + 1) * SPAN], scratch[1][thread]
        for j in range(len(inside)):
            weights[j] = exp((wide(inside[j]) - top) * scale)
        token = span * SPAN + _first_reaching(weights[: len(inside)], left)[0]
    else:
        while token < len(row) - 1 and wide(row[token]) < top:
            token += 1
    logprob = (wide(row[token]) - top) * scale - f32(np.log(total))
    tokens[task], logprobs[task] = token, f32(np.inf) if bad else logprob


@kernel
def log_sum_exp(task: int, _: int, logits: Array, out: Array) -> None:
    top, bad = _largest(logits[task])
    out[task] = f32(np.inf) if bad else top + np.log(_sum_exp(logits[task], top, f32(1)))


@kernel
def logprob_backward(
    task: int, _: int, logits: Array, ids: Array, normalisers: Array, gradient: Array, out: Array
) -> None:
    """Compute (one-hot − softmax) · gradient."""
    row, result, normaliser, incoming = logits[task], out[task], normalisers[task], gradient[task]
    for j in range(len(row)):
        result[j] = like(result, -incoming * exp(wide(row[j]) - normaliser))
    result[ids[task]] = like(result, incoming * (f32(1) - exp(wide(row[ids[task]]) - normaliser)))
