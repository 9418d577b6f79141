"""These kernels are flash attention over the learner's packed row, in which a shared prefix stands once.

Token i sees token j when j ≤ i < ends[j]. Tiles hold LANES keys by LANES queries, with the queries along the
vector lanes, so that a softmax needs no sum across lanes. Keys and values come as fp32 [heads, tokens, size].
"""

import numpy as np

from offbeat.kernels.launch import inline, kernel
from offbeat.kernels.simd import LANES, Array, exp, f32, like, product, wide


@inline
def _transpose(source: Array, head: int, first: int, scale: f32, out: Array) -> None:
    """Copy one head of LANES tokens into [size, LANES], with zeros past the row's end."""
    for lane in range(LANES):
        for j in range(len(out)):
            out[j, lane] = (
                wide(source[first + lane, head, j]) * scale if first + lane < len(source) else f32(0)
            )


@inline
def _scores(keys: Array, queries: Array, key_start: int, query_start: int, row: tuple, out: Array) -> None:
    """Fill a tile with scores, or with −∞ where the key is hidden from the query."""
    positions, ends, _, window = row
    product(out, keys, queries, False)
    at = positions[query_start : query_start + LANES]
    for k in range(len(out)):
        key, scores = key_start + k, out[k]
        low, high, reach = (
            np.int32(key - query_start),
            np.int32(ends[key] - query_start),
            np.int32(positions[key] + window),
        )
        for lane in range(LANES):
            seen = (np.int32(lane) >= low) & (np.int32(lane) < high) & (at[lane] < reach)
            scores[lane] = scores[lane] if seen else f32(-np.inf)


@kernel
def forward(
    task: int, thread: int, qkv: tuple, row: tuple, scaling: float, scratch: tuple, out: Array, lse: Array
) -> None:
    """Attend from LANES tokens of one head, and keep each one's log-sum-exp for the backward pass."""
    (query, key, value), tiles = qkv, len(row[2])
    head, first = task // tiles, task % tiles * LANES
    shared = head // (query.shape[1] // len(key))
    queries, sums, tile, running = (
        scratch[0][thread],
        scratch[1][thread],
        scratch[2][thread],
        scratch[3][thread],
    )
    top, total, shrink = running[0], running[1], running[2]
    _transpose(query, head, first, f32(scaling), queries)
    top[:], total[:], sums[:] = f32(-1e30), f32(0), f32(0)
    for start in range(0, first + 1, LANES):
        if row[2][start // LANES] <= first:  # no query here follows any of these keys
            continue
        scores = tile[: min(LANES, len(query) - start)]
        _scores(key[shared, start : start + LANES], queries, start, first, row, scores)
        for lane in range(LANES):
            shrink[lane] = top[lane]
        for k in range(len(scores)):
            for lane in range(LANES):
                top[lane] = max(top[lane], scores[k, lane])
        for lane in range(LANES):
            shrink[lane] = exp(shrink[lane] - top[lane])
            total[lane] *= shrink[lane]
        for k in range(len(scores)):
            for lane in range(LANES):
                scores[k, lane] = exp(scores[k, lane] - top[lane])
                total[lane] += scores[k, lane]
        for j in range(len(sums)):
            for lane in range(LANES):
                sums[j, lane] *= shrink[lane]
        product(sums, value[shared, start : start + LANES].T, scores, True)
    for lane in range(min(LANES, len(query) - first)):
        lse[head, first + lane], scale = top[lane] + np.log(total[lane]), f32(1) / total[lane]
        for j in range(len(sums)):
            out[first + lane, head, j] = like(out, sums[j, lane] * scale)


@kernel
def backward(
    task: int, thread: int, qkv: tuple, row: tuple, scaling: float, scratch: tuple, saved: tuple, out: tuple
) -> None:
    """Take one key head and a share of the query tiles. Each share has its own sums for keys and values."""
    (query, key, value), (output, gradient, lse), (for_query, for_keys, for_values) = qkv, saved, out
    share, shared, group = task // len(key), task % len(key), query.shape[1] // len(key)
    queries, incoming, sums = scratch[0][thread], scratch[1][thread], scratch[4][thread]
    flat_queries, flat_incoming, along = scratch[5][thread], scratch[6][thread], scratch[3][thread, 0]
    for first in range(share * LANES, len(query), len(for_keys) * LANES):
        count = min(LANES, len(query) - first)
        for head in range(shared * group, (shared + 1) * group):
            _transpose(query, head, first, f32(scaling), queries)
            _transpose(gradient, head, first, f32(1), incoming)
            sums[:], along[:], normalisers = f32(0), f32(0), lse[head, first : first + LANES]
            for lane in range(count):
                for j in range(len(queries)):
                    flat_queries[lane, j] = wide(query[first + lane, head, j]) * f32(scaling)
                dot = f32(0)
                for j in range(len(incoming)):
                    flat_incoming[lane, j] = wide(gradient[first + lane, head, j])
                    dot += flat_incoming[lane, j] * wide(output[first + lane, head, j])
                along[lane] = dot
            for start in range(0, first + 1, LANES):
                if row[2][start // LANES] <= first:
                    continue
                keys, end = key[shared, start : start + LANES], min(start + LANES, len(query))
                weights, slopes = scratch[2][thread, : len(keys)], scratch[7][thread, : len(keys)]
                _scores(keys, queries, start, first, row, weights)
                product(slopes, value[shared, start:end], incoming, False)
                for k in range(len(keys)):
                    for lane in range(LANES):
                        weights[k, lane] = exp(weights[k, lane] - normalisers[lane])
                        slopes[k, lane] = weights[k, lane] * (slopes[k, lane] - along[lane])
                product(for_values[share, shared, start:end], weights[:, :count], flat_incoming, True)
                product(for_keys[share, shared, start:end], slopes[:, :count], flat_queries, True)
                product(sums, keys.T, slopes, True)
            for lane in range(count):
                for j in range(len(sums)):
                    for_query[first + lane, head, j] = like(for_query, sums[j, lane] * f32(scaling))
