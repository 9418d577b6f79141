"""These kernels do the steps between a layer's matrix products. A task is one token unless it says otherwise."""

import numpy as np

from offbeat.kernels.launch import inline, kernel
from offbeat.kernels.simd import Array, exp, f32, like, wide

ROWS_PER_TASK = 32  # where a task sums over tokens
WEIGHTS_PER_TASK = 2**15


@inline
def _inverse_rms(row: Array, eps: float) -> f32:
    squares = f32(0)
    for j in range(len(row)):
        squares += wide(row[j]) * wide(row[j])
    return f32(1) / np.sqrt(squares / f32(len(row)) + f32(eps))


@inline
def normalise(row: Array, weight: Array, eps: float, out: Array) -> None:
    scale = _inverse_rms(row, eps)
    for j in range(len(row)):
        out[j] = like(out, wide(row[j]) * scale * weight[j])


@kernel
def rms_norm(token: int, _: int, x: Array, weight: Array, eps: float, out: Array) -> None:
    normalise(x[token], weight, eps, out[token])


@kernel
def add_rms_norm(
    token: int, _: int, stream: Array, update: Array, scale: float, weight: Array, eps: float, out: Array
) -> None:
    """Add `scale` times the update to the residual stream in place, and normalise the sum."""
    row, addend = stream[token], update[token]
    for j in range(len(row)):
        row[j] += f32(scale) * wide(addend[j])
    normalise(row, weight, eps, out[token])


@kernel
def rms_norm_backward(
    task: int, _: int, x: Array, weight: Array, eps: float, gradient: Array, for_x: Array, for_weight: Array
) -> None:
    sums = for_weight[task]
    for token in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, len(x))):
        row, incoming, out = x[token], gradient[token], for_x[token]
        scale, along = _inverse_rms(row, eps), f32(0)
        for j in range(len(row)):
            term = wide(incoming[j]) * wide(row[j]) * scale
            sums[j] += term
            along += term * weight[j]
        along *= scale / f32(len(row))
        for j in range(len(row)):
            out[j] = like(out, (wide(incoming[j]) * weight[j] - wide(row[j]) * along) * scale)


@inline
def _sigmoid(x: f32) -> f32:
    return f32(1) / (f32(1) + exp(min(-x, f32(80))))


@kernel
def swiglu(token: int, _: int, gate: Array, up: Array, out: Array) -> None:
    """Compute silu(gate) · up from the first columns of `gate` and the last of `up`, which may be one array."""
    row = out[token]
    gates, ups = gate[token], up[token, up.shape[1] - len(row) :]
    for j in range(len(row)):
        row[j] = like(row, wide(gates[j]) * _sigmoid(wide(gates[j])) * wide(ups[j]))


@kernel
def swiglu_backward(
    token: int, _: int, gate: Array, up: Array, gradient: Array, for_gate: Array, for_up: Array
) -> None:
    gates, ups, incoming, to_gate, to_up = (
        gate[token],
        up[token],
        gradient[token],
        for_gate[token],
        for_up[token],
    )
    for j in range(len(gates)):
        x, sigmoid = wide(gates[j]), _sigmoid(wide(gates[j]))
        to_up[j] = like(to_up, wide(incoming[j]) * x * sigmoid)
        to_gate[j] = like(to_gate, wide(incoming[j]) * wide(ups[j]) * sigmoid * (f32(1) + x - x * sigmoid))


@inline
def rotate(head: Array, cos: Array, sin: Array, sign: f32, out: Array) -> None:
    half = len(head) // 2
    firsts, seconds, low, high = head[:half], head[half:], out[:half], out[half:]
    for j in range(half):
        a, b = wide(firsts[j]), wide(seconds[j])
        low[j], high[j] = like(out, a * cos[j] - sign * b * sin[j]), like(out, b * cos[j] + sign * a * sin[j])


@kernel
def rotary(token: int, _: int, x: Array, cos: Array, sin: Array, sign: float, out: Array) -> None:
    """Rotate [tokens, heads, size] by halves. The sign −1 turns back, which is also the backward pass."""
    for head in range(x.shape[1]):
        rotate(x[token, head], cos[token], sin[token], f32(sign), out[token, head])


@kernel
def add_into(task: int, _: int, total: Array, addend: Array) -> None:
    """Add one flat array into another of fp32."""
    start = task * WEIGHTS_PER_TASK
    part, other = total[start : start + WEIGHTS_PER_TASK], addend[start : start + WEIGHTS_PER_TASK]
    for j in range(len(part)):
        part[j] += wide(other[j])


@kernel
def dither(task: int, _: int, bits: Array, noise: Array, out: Array) -> None:
    """Add the noise, over and over, to the bits of fp32 weights, and keep the high halves."""
    start = task * len(noise)
    part, result = bits[start : start + len(noise)], out[start : start + len(noise)]
    for j in range(len(part)):
        result[j] = np.uint16(np.int32(part[j] + noise[j]) >> 16)
