"""Holds the pieces that the attention kernels share. A tile's sides are powers of two, so heads are padded."""

import triton
import triton.language as tl

FLOOR = tl.constexpr(-1e30)  # a running maximum starts here, since −∞ less −∞ is not a number


@triton.jit
def load_rows(base, rows, live, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Read the `live` ones of some rows of a matrix that is SIZE wide, with zeros elsewhere."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(base + rows.to(tl.int64)[:, None] * SIZE + columns, live[:, None] & (columns < SIZE), 0.0)


@triton.jit
def store_rows(base, rows, live, tile, SIZE: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    places = base + rows.to(tl.int64)[:, None] * SIZE + columns
    tl.store(places, tile.to(base.dtype.element_ty), live[:, None] & (columns < SIZE))


@triton.jit
def product(left, right):
    """Multiply in the type of `right`. By default, Triton would round fp32 to the 10 bits of TF32."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def capped(scores, CAP: tl.constexpr):
    """Give CAP · tanh(scores / CAP), or the scores themselves if CAP is 0."""
    if CAP > 0:
        scores = CAP - 2 * CAP / (1 + tl.exp(tl.minimum(scores * (2 / CAP), 80.0)))
    return scores


@triton.jit
def fold(scores, values, top, total, sums):
    """Take one more tile of keys into each row's highest score, sum of weights and weighted sum of values."""
    higher = tl.maximum(top, tl.max(scores, 1))
    weights, kept = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
    return higher, total * kept + tl.sum(weights, 1), sums * kept[:, None] + product(weights, values)
