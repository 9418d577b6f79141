"""These kernels attend over the learner's packed row where it lies, and take the gradient.

Token j is seen by the tokens from j up to `ends[j]`, which are those that continue it. A program takes one tile of
one query head, and visits only the tiles that `partners[starts[tile] : starts[tile + 1]]` lists. `positions` and
`ends` are padded to whole tiles, `ends` with zeros. `lse` and `deltas` are [HEADS, padded tokens].
"""

import triton
import triton.language as tl

from offbeat.kernels.gpu.tiles import FLOOR, capped, fold, load_rows, product, store_rows


@triton.jit
def _visible(queries, keys, positions, ends, window):
    """Tell which keys each query sees. One of the two is a column of indices, and the other a row."""
    near = tl.load(positions + queries) - tl.load(positions + keys) < window
    return (keys <= queries) & (queries < tl.load(ends + keys)) & near


@triton.jit
def _through_cap(gradient, scores, CAP: tl.constexpr):
    """Take a gradient back through the soft cap that gave these scores."""
    if CAP > 0:
        gradient *= 1 - scores * scores * (1 / (CAP * CAP))
    return gradient


@triton.jit(do_not_specialize=["tokens", "window"])
def forward(
    query,  # [tokens, HEADS, SIZE]
    key,  # [tokens, KEY_HEADS, SIZE]
    value,  # [tokens, KEY_HEADS, VALUE_SIZE]
    sinks,  # [HEADS], or None
    out,  # [tokens, HEADS, VALUE_SIZE]
    lse,
    positions,
    ends,
    starts,
    partners,
    tokens,
    scaling,
    window,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    TILE: tl.constexpr,
):
    tile, head = tl.program_id(0), tl.program_id(1)
    own, key_head = tile * TILE + tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    queries = load_rows(query, own * HEADS + head, own < tokens, SIZE, PADDED)
    top, total = tl.full([TILE], FLOOR, tl.float32), tl.full([TILE], 0, tl.float32)
    if sinks is not None:  # a sink is a key with no value
        top, total = tl.maximum(top, tl.load(sinks + head).to(tl.float32)), total + 1
    sums = tl.full([TILE, VALUE_PADDED], 0, tl.float32)
    for index in range(tl.load(starts + tile), tl.load(starts + tile + 1)):
        other = tl.load(partners + index) * TILE + tl.arange(0, TILE)
        keys = load_rows(key, other * KEY_HEADS + key_head, other < tokens, SIZE, PADDED)
        values = load_rows(value, other * KEY_HEADS + key_head, other < tokens, VALUE_SIZE, VALUE_PADDED)
        scores = capped(product(queries, tl.trans(keys)) * scaling, CAP)
        visible = _visible(own[:, None], other[None, :], positions, ends, window)
        top, total, sums = fold(tl.where(visible, scores, float("-inf")), values, top, total, sums)
    total = tl.maximum(total, 1e-30)  # the padding sees nothing
    store_rows(out, own * HEADS + head, own < tokens, sums / total[:, None], VALUE_SIZE, VALUE_PADDED)
    tl.store(lse + head * tl.num_programs(0) * TILE + own, top + tl.log(total))


@triton.jit(do_not_specialize=["tokens", "window"])
def query_backward(
    query,
    key,
    value,
    out,
    for_out,
    lse,
    deltas,  # written here: each output's product with its gradient
    for_query,
    positions,
    ends,
    starts,
    partners,
    tokens,
    scaling,
    window,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    TILE: tl.constexpr,
):
    tile, head = tl.program_id(0), tl.program_id(1)
    own, key_head = tile * TILE + tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    rows, live, by_head = own * HEADS + head, own < tokens, head * tl.num_programs(0) * TILE + own
    queries = load_rows(query, rows, live, SIZE, PADDED)
    gradients = load_rows(for_out, rows, live, VALUE_SIZE, VALUE_PADDED)
    outputs = load_rows(out, rows, live, VALUE_SIZE, VALUE_PADDED)
    delta, normaliser = tl.sum(outputs.to(tl.float32) * gradients.to(tl.float32), 1), tl.load(lse + by_head)
    tl.store(deltas + by_head, delta)
    sums = tl.full([TILE, PADDED], 0, tl.float32)
    for index in range(tl.load(starts + tile), tl.load(starts + tile + 1)):
        other = tl.load(partners + index) * TILE + tl.arange(0, TILE)
        keys = load_rows(key, other * KEY_HEADS + key_head, other < tokens, SIZE, PADDED)
        values = load_rows(value, other * KEY_HEADS + key_head, other < tokens, VALUE_SIZE, VALUE_PADDED)
        scores = capped(product(queries, tl.trans(keys)) * scaling, CAP)
        visible = _visible(own[:, None], other[None, :], positions, ends, window)
        weights = tl.exp(tl.where(visible, scores - normaliser[:, None], float("-inf")))
        for_scores = weights * (product(gradients, tl.trans(values)) - delta[:, None])
        sums += product(_through_cap(for_scores, scores, CAP), keys)
    store_rows(for_query, rows, live, sums * scaling, SIZE, PADDED)


@triton.jit(do_not_specialize=["tokens", "window"])
def key_backward(
    query,
    key,
    value,
    for_out,
    lse,
    deltas,
    for_key,  # [tokens, HEADS, SIZE]: each query head's part
    for_value,  # [tokens, HEADS, VALUE_SIZE]
    positions,
    ends,
    starts,
    partners,
    tokens,
    scaling,
    window,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    TILE: tl.constexpr,
):
    tile, head = tl.program_id(0), tl.program_id(1)
    own, key_head = tile * TILE + tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    keys = load_rows(key, own * KEY_HEADS + key_head, own < tokens, SIZE, PADDED)
    values = load_rows(value, own * KEY_HEADS + key_head, own < tokens, VALUE_SIZE, VALUE_PADDED)
    key_sums = tl.full([TILE, PADDED], 0, tl.float32)
    value_sums = tl.full([TILE, VALUE_PADDED], 0, tl.float32)
    for index in range(tl.load(starts + tile), tl.load(starts + tile + 1)):
        other = tl.load(partners + index) * TILE + tl.arange(0, TILE)
        by_head = head * tl.num_programs(0) * TILE + other
        queries = load_rows(query, other * HEADS + head, other < tokens, SIZE, PADDED)
        gradients = load_rows(for_out, other * HEADS + head, other < tokens, VALUE_SIZE, VALUE_PADDED)
        scores = capped(product(keys, tl.trans(queries)) * scaling, CAP)  # [keys, queries]
        visible = _visible(other[None, :], own[:, None], positions, ends, window)
        weights = tl.exp(tl.where(visible, scores - tl.load(lse + by_head)[None, :], float("-inf")))
        value_sums += product(weights, gradients)
        for_scores = weights * (product(values, tl.trans(gradients)) - tl.load(deltas + by_head)[None, :])
        key_sums += product(_through_cap(for_scores, scores, CAP), queries)
    store_rows(for_key, own * HEADS + head, own < tokens, key_sums * scaling, SIZE, PADDED)
    store_rows(for_value, own * HEADS + head, own < tokens, value_sums, VALUE_SIZE, VALUE_PADDED)
