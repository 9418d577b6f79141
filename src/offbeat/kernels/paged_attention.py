"""These kernels write the engine's paged cache, and attend over it in place. A block holds LANES tokens."""

import numpy as np

from offbeat.kernels.launch import inline, kernel
from offbeat.kernels.layers import normalise, rotate
from offbeat.kernels.simd import LANES, Array, exp, f32, larger, like, product, wide


@inline
def _distance(first: Array, second: Array) -> np.int64:
    return np.int64(second.ctypes.data) - np.int64(first.ctypes.data)


@inline
def _store(token: int, head: int, key: Array, value: Array, cache: tuple, step: tuple) -> None:
    positions, owners, tables = step
    block, offset = tables[owners[token], positions[token] // LANES], positions[token] % LANES
    keys, values = cache[0][block, head], cache[1][block, head, offset]
    for j in range(len(key)):
        keys[j, offset] = like(keys, wide(key[j]))
    for j in range(len(value)):
        values[j] = value[j]


@kernel
def write(token: int, _: int, key: Array, value: Array, cache: tuple, step: tuple) -> None:
    for head in range(key.shape[1]):
        _store(token, head, key[token, head], value[token, head], cache, step)


@kernel
def rotate_and_write(
    token: int,
    thread: int,
    qkv: Array,
    norms: tuple,
    angles: tuple,
    cache: tuple,
    step: tuple,
    scratch: Array,
    query: Array,
) -> None:
    """Take [tokens, heads, size] through any head norms and the rotary embedding, into `query` and the cache."""
    heads, key_heads, work = query.shape[1], cache[0].shape[1], scratch[thread]
    for head in range(heads + key_heads):
        source, normed, rotated = qkv[token, head], work[0], work[1]
        if len(norms[0]):
            normalise(source, norms[0][0 if head < heads else 1], norms[1], normed)
        else:
            for j in range(len(source)):
                normed[j] = wide(source[j])
        rotate(normed, angles[0][token], angles[1][token], f32(1), rotated)
        if head < heads:
            result = query[token, head]
            for j in range(len(result)):
                result[j] = like(result, rotated[j])
        else:
            _store(token, head - heads, rotated, qkv[token, head + key_heads], cache, step)


@kernel
def attend(
    task: int, thread: int, query: Array, cache: tuple, step: tuple, layer: tuple, scratch: tuple, out: Array
) -> None:
    """Attend from one token's queries that share a key head. Neighbouring tasks read the same prompt."""
    (keys, values), (positions, owners, tables), (scaling, window, cap) = cache, step, layer
    head, token, group = task // len(query), task % len(query), query.shape[1] // keys.shape[1]
    queries, scores, sums = scratch[0][thread], scratch[1][thread], scratch[2][thread]
    table, end = tables[owners[token]], positions[token] + 1
    next_table = tables[owners[min(token + 1, len(query) - 1)]]  # whose blocks are fetched ahead
    start = max(end - window, 0)
    for g in range(group):
        source, target = query[token, head * group + g], queries[g]
        for j in range(len(target)):
            target[j] = wide(source[j]) * f32(scaling)

    first, last = start // LANES, (end + LANES - 1) // LANES
    for block in range(first, last):
        these = keys[table[block], head]
        following = keys[next_table[block], head]
        product(
            scores[:, block * LANES : (block + 1) * LANES], queries, these, False, _distance(these, following)
        )
    for g in range(group):
        row = scores[g, first * LANES : last * LANES]
        if cap:
            for j in range(len(row)):
                row[j] = f32(cap) - f32(2 * cap) / (f32(1) + exp(min(row[j] * f32(2 / cap), f32(80))))
        for j in range(first * LANES, start):
            scores[g, j] = -np.inf
        for j in range(end, last * LANES):
            scores[g, j] = -np.inf
        top, total = f32(-np.inf), f32(0)
        for j in range(len(row)):
            top = larger(top, row[j])
        for j in range(len(row)):
            row[j] = exp(row[j] - top)
            total += row[j]
        queries[g, 0] = f32(1) / total  # the queries are used up
    for block in range(first, last):
        these = values[table[block], head]
        following = values[next_table[block], head]
        weights = scores[:, block * LANES : min((block + 1) * LANES, end)]
        product(sums, weights, these, block > first, _distance(these, following))
    for g in range(group):
        source, result, scale = sums[g], out[token, head * group + g], queries[g, 0]
        for j in range(len(result)):
            result[j] = like(result, source[j] * scale)
