"""These kernels attend over the engine's paged cache where it lies.

A program takes one key head and some neighbouring tokens of one sequence, with all the query heads that share it.
A decoding step has too few of those to fill a GPU, so there each sequence's blocks are split among programs too.
"""

import triton
import triton.language as tl

from offbeat.kernels.gpu.tiles import FLOOR, capped, fold, load_rows, product, store_rows


@triton.jit(do_not_specialize=["table_width", "window"])
def attend(
    query,  # [tokens, HEADS, SIZE]
    keys,  # [blocks, KEY_HEADS, SIZE, BLOCK]
    values,  # [blocks, KEY_HEADS, BLOCK, VALUE_SIZE]
    sinks,  # [HEADS], or None
    positions,  # [tokens]
    owners,  # [tokens]
    tables,  # [sequences, table_width]
    starts,  # [tiles + 1]: the first token of each tile, or None where each token is one
    out,  # [tokens, HEADS, splits, VALUE_SIZE]
    lse,  # [tokens, HEADS, splits], or None where there is one split
    table_width,
    scaling,
    window,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tile, key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if starts is None:
        first, count = tile, 1
    else:
        first = tl.load(starts + tile).to(tl.int32)
        count = tl.load(starts + tile + 1).to(tl.int32) - first
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    steps, heads = tl.arange(0, ROWS) // GROUP, key_head * GROUP + tl.arange(0, ROWS) % GROUP
    rows, live = (first + steps) * HEADS + heads, steps < count
    queries = load_rows(query, rows, live, SIZE, PADDED)

    position = tl.load(positions + first).to(tl.int32)
    table = tables + tl.load(owners + first) * table_width
    low, high = tl.maximum(position + 1 - window, 0) // BLOCK, (position + count - 1) // BLOCK + 1
    share = (high - low + splits - 1) // splits

    top, total = tl.full([ROWS], FLOOR, tl.float32), tl.full([ROWS], 0, tl.float32)
    if sinks is not None:  # a sink is a key with no value, which the first split counts
        top = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), top)
        total = tl.where(split == 0, 1.0, total)
    sums = tl.full([ROWS, VALUE_PADDED], 0, tl.float32)
    offsets, sizes = tl.arange(0, BLOCK), tl.arange(0, PADDED)
    for place in range(low + split * share, tl.minimum(low + (split + 1) * share, high)):
        block = tl.load(table + place) * KEY_HEADS + key_head
        key = load_rows(keys + block * (SIZE * BLOCK), sizes, sizes < SIZE, BLOCK, BLOCK)
        value = load_rows(
            values + block * (BLOCK * VALUE_SIZE), offsets, offsets < BLOCK, VALUE_SIZE, VALUE_PADDED
        )
        behind = (position + steps)[:, None] - (place * BLOCK + offsets)[None, :]
        scores = capped(product(queries, key) * scaling, CAP)
        scores = tl.where((behind >= 0) & (behind < window), scores, float("-inf"))
        top, total, sums = fold(scores, value, top, total, sums)

    total = tl.maximum(total, 1e-30)  # a split may have had no block
    store_rows(out, rows * splits + split, live, sums / total[:, None], VALUE_SIZE, VALUE_PADDED)
    if lse is not None:
        tl.store(lse + rows * splits + split, top + tl.log(total), live)


@triton.jit(do_not_specialize=["count", "splits"])
def merge(parts, lse, out, count, splits, SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """Average the splits' outputs, each by its share of the softmax."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    top, total = tl.full([ROWS], FLOOR, tl.float32), tl.full([ROWS], 0, tl.float32)
    sums = tl.full([ROWS, PADDED], 0, tl.float32)
    for split in range(splits):
        own = tl.load(lse + rows * splits + split, live, 0.0)
        higher = tl.maximum(top, own)
        weight, kept = tl.exp(own - higher), tl.exp(top - higher)
        part = load_rows(parts, rows * splits + split, live, SIZE, PADDED)
        top, total, sums = higher, total * kept + weight, sums * kept[:, None] + part * weight[:, None]
    store_rows(out, rows, live, sums / total[:, None], SIZE, PADDED)
