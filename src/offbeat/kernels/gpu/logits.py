"""This kernel draws a token from each row of logits. It reads the row twice, and writes nothing as wide."""

import triton
import triton.language as tl


@triton.jit
def _span(row, index, VOCABULARY: tl.constexpr, SPAN: tl.constexpr):
    ids = index * SPAN + tl.arange(0, SPAN)
    return tl.where(ids < VOCABULARY, tl.load(row + ids, ids < VOCABULARY, 0.0).to(tl.float32), float("-inf"))


@triton.jit
def _reaching(weights, target, COUNT: tl.constexpr):
    """Find the first weight at which the running sum reaches `target`. Rounding never lets a zero be chosen."""
    places = tl.arange(0, COUNT)
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    return tl.min(tl.where((tl.cumsum(weights, 0) >= target) & (weights > 0), places, last), 0)


@triton.jit
def draw(
    logits,  # [rows, VOCABULARY]
    settings,  # [rows, 2]: the temperature, and a uniform in (0, 1]
    out,  # [rows, 2]: the token and its log-prob
    VOCABULARY: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,  # a power of two
):
    index = tl.program_id(0)
    row, spans = logits + index.to(tl.int64) * VOCABULARY, tl.arange(0, SPANS)
    temperature, uniform = tl.load(settings + 2 * index), tl.load(settings + 2 * index + 1)
    greedy = temperature == 0
    temperature = tl.where(greedy, 1.0, temperature)

    tops = tl.full([SPANS], float("-inf"), tl.float32)
    for span in range((VOCABULARY + SPAN - 1) // SPAN):
        tops = tl.where(spans == span, tl.max(_span(row, span, VOCABULARY, SPAN), 0), tops)
    top, sums = tl.max(tops, 0), tl.full([SPANS], 0, tl.float32)
    for span in range((VOCABULARY + SPAN - 1) // SPAN):
        weights = tl.exp((_span(row, span, VOCABULARY, SPAN) - top) / temperature)
        sums = tl.where(spans == span, tl.sum(weights, 0), sums)
    total = tl.sum(sums, 0)

    # A greedy draw gives weight to the highest logits alone, and takes the first of them.
    target, least = tl.where(greedy, 0.0, uniform * total), tl.where(greedy, 0.0, float("-inf"))
    chosen = _reaching(tl.where(tops - top < least, 0.0, sums), target, SPANS)
    target -= tl.sum(tl.where(spans < chosen, sums, 0.0), 0)
    scaled = (_span(row, chosen, VOCABULARY, SPAN) - top) / temperature
    place = _reaching(tl.where(scaled < least, 0.0, tl.exp(scaled)), target, SPAN)
    picked = tl.sum(tl.where(tl.arange(0, SPAN) == place, scaled, 0.0), 0)
    tl.store(out + 2 * index, (chosen * SPAN + place).to(tl.float32))
    tl.store(out + 2 * index + 1, picked - tl.log(total))
