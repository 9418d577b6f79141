"""These kernels write the engine's paged cache, and attend over it in place. A block holds LANES tokens.

A task is one key head of one token, with the query heads that share it. Neighbouring tasks read the same prompt.
"""

import numpy as np

from offbeat.kernels.launch import inline, kernel
from offbeat.kernels.layers import normalise, rotate
from offbeat.kernels.simd import LANES, Array, exp, f32, larger, like, product, wide

_SHORT = 8  # blocks, up to which a sequence is fetched whole while the one before it attends


@inline
def _store(token: int, head: int, key: Array, value: Array, cache: tuple, step: tuple) -> None:
    positions, owners, tables = step
    block, offset = tables[owners[token], positions[token] // LANES], positions[token] % LANES
    keys, values = cache[0][block, head], cache[1][block, head, offset]
    for j in range(len(key)):
        keys[j, offset] = like(keys, wide(key[j]))
    for j in range(len(value)):
        values[j] = value[j]


@inline
def _rotate_and_store(
    token: int, head: int, inputs: tuple, cache: tuple, step: tuple, work: Array, query: Array
) -> None:
    """Take a projection's output through any head norms and the rotary embedding, into `query` and the cache."""
    qkv, (norms, eps), (cos, sin) = inputs
    heads, key_heads, normed, rotated = query.shape[1], cache[0].shape[1], work[0], work[1]
    group = heads // key_heads
    for g in range(group + 1):  # the key comes last
        source = qkv[token, head * group + g if g < group else heads + head]
        if len(norms):
            normalise(source, norms[g // group], eps, normed)
        else:
            for j in range(len(source)):
                normed[j] = wide(source[j])
        rotate(normed, cos[token], sin[token], f32(1), rotated)
        if g < group:
            result = query[token, head * group + g]
            for j in range(len(result)):
                result[j] = like(result, rotated[j])
    _store(token, head, rotated, qkv[token, heads + key_heads + head], cache, step)


@inline
def _softmax(row: Array, start: int, end: int, cap: float, sink: f32) -> f32:
    """Turn scores into weights, with zeros outside [start, end), and return their sum with the sink's."""
    if cap:
        for j in range(len(row)):
            row[j] = f32(cap) - f32(2 * cap) / (f32(1) + exp(min(row[j] * f32(2 / cap), f32(80))))
    for j in range(start):
        row[j] = -np.inf
    for j in range(end, len(row)):
        row[j] = -np.inf
    top, total = sink, f32(0)
    for j in range(len(row)):
        top = larger(top, row[j])
    for j in range(len(row)):
        row[j] = exp(row[j] - top)
        total += row[j]
    return total + exp(sink - top)


@inline
def _attend(
    token: int, head: int, query: Array, cache: tuple, step: tuple, layer: tuple, work: tuple, out: Array
) -> None:
    (keys, values), (positions, owners, tables), (scaling, window, cap, sinks) = cache, step, layer
    (queries, scores, sums), group = work, query.shape[1] // keys.shape[1]
    for g in range(group):
        source, target = query[token, head * group + g], queries[g]
        for j in range(len(target)):
            target[j] = wide(source[j]) * f32(scaling)
    table, end = tables[owners[token]], positions[token] + 1
    start = max(end - window, 0)
    first, last = start // LANES, (end + LANES - 1) // LANES
    # The weights have pushed the cache out to main memory, so each product fetches a block that comes later.
    later, lead = (
        (tables[owners[min(token + 1, len(query) - 1)]], 0) if last - first <= _SHORT else (table, 2)
    )

    for block in range(first, last):
        ahead = (later[min(block + lead, last - 1)] - table[block]) * keys.strides[0]
        product(
            scores[:, block * LANES : (block + 1) * LANES], queries, keys[table[block], head], False, ahead
        )
    for g in range(group):  # the queries are used up, and can hold the sums
        sink = sinks[head * group + g] if len(sinks) else f32(-1e30)
        queries[g, 0] = _softmax(
            scores[g, first * LANES : last * LANES], start % LANES, end - first * LANES, cap, sink
        )
    for block in range(first, last):
        ahead = (later[min(block + lead, last - 1)] - table[block]) * values.strides[0]
        weights = scores[:, block * LANES : min((block + 1) * LANES, end)]
        product(sums, weights, values[table[block], head], block > first, ahead)
    for g in range(group):
        source, result, scale = sums[g], out[token, head * group + g], f32(1) / queries[g, 0]
        for j in range(len(result)):
            result[j] = like(result, source[j] * scale)


@kernel
def write(task: int, _: int, key: Array, value: Array, cache: tuple, step: tuple) -> None:
    head, token = divmod(task, len(key))
    _store(token, head, key[token, head], value[token, head], cache, step)


@kernel
def attend(
    task: int, thread: int, query: Array, cache: tuple, step: tuple, layer: tuple, work: tuple, out: Array
) -> None:
    head, token = divmod(task, len(query))
    _attend(token, head, query, cache, step, layer, (work[0][thread], work[1][thread], work[2][thread]), out)


@kernel
def from_projection(
    task: int,
    thread: int,
    inputs: tuple,
    cache: tuple,
    step: tuple,
    layer: tuple,
    work: tuple,
    out: Array,
    do: tuple,
) -> None:
    """Write, attend, or both, from [tokens, heads, size]. `out` holds the queries in between."""
    head, token = divmod(task, len(out))
    if do[0]:
        _rotate_and_store(token, head, inputs, cache, step, work[3][thread], out)
    if do[1]:
        _attend(
            token, head, out, cache, step, layer, (work[0][thread], work[1][thread], work[2][thread]), out
        )
