"""This module reads inequalities, intervals and set-builder notation as unions of spans of the real line."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from offbeat.rewards.maths.brackets import find_outside, split_outside, unwrap
from offbeat.rewards.maths.lists import read_tuple
from offbeat.rewards.maths.numbers import read_number

VARIABLE = r"(?:[a-zA-Z]|\\(?!pi\b|infty)[a-zA-Z]+)(?: ?_ ?(?:\w|\{[^{}]*\}))?"
INEQUALITY = r"<|>|\\[lg]e(?![a-z])"
LOOKS_LIKE_REGION = re.compile(rf"{INEQUALITY}|\\(?:ne|in|cup|setminus)(?![a-z])|\\mathbb\{{R\}}")

_BELOW, _ABOVE = "-\\infty", "\\infty"


@dataclass(frozen=True)
class Span:
    low: str
    high: str
    brackets: str  # such as "(]"
    variable: str | None = None


def read_chain(item: str) -> tuple[list[str], list[bool]] | None:
    """Returns an inequality's terms in rising order, and which steps are strict: `3 \\ge x > 1` has `1`, `x`, `3`."""
    signs = [match[0] for match in find_outside(item, INEQUALITY)]
    terms, strict = split_outside(item, INEQUALITY), [sign in ("<", ">") for sign in signs]
    if signs and all(sign in ("<", "\\le") for sign in signs):
        return terms, strict
    if signs and all(sign in (">", "\\ge") for sign in signs):
        return terms[::-1], strict[::-1]
    return None


def read_region(items: list[str]) -> list[Span] | None:
    """Reads items as spans of the real line, or returns None if one is not: `["x < 0", "[1, 2]"]` gives two."""
    pieces = [_spans(piece) for item in items for piece in split_outside(item, r"\\cup(?![a-z])")]
    return [span for spans in pieces for span in spans] if all(pieces) else None


def _spans(piece: str) -> list[Span]:
    piece = re.sub(rf"^{VARIABLE} ?\\in(?![a-z]) ?", "", piece)
    if piece == "\\mathbb{R}":
        return [Span(_BELOW, _ABOVE, "()")]
    if hole := re.fullmatch(rf"{VARIABLE} ?\\ne(?![a-z])(.+)", piece):
        return _without(_spans("\\mathbb{R}"), [hole[1].strip()])
    if holes := re.fullmatch(r"(.+[)\]}]) ?(?:\\setminus|\\backslash|-) ?\\\{([^|]+)\\\}", piece):
        return _without(_spans(holes[1]), split_outside(holes[2], ","))
    if (wrapped := unwrap(piece)) and wrapped[0] == "{}":
        if builder := re.fullmatch(
            rf"{VARIABLE} ?(?:\\in ?\\mathbb\{{R\}} ?)?(?:\||:|\\mid)(.+)", wrapped[1]
        ):
            return read_region(split_outside(builder[1], ",")) or []
        return [Span(point, point, "[]") for point in split_outside(wrapped[1], ",")]
    if (interval := read_tuple(piece)) and len(interval[1]) == 2:
        return [Span(interval[1][0], interval[1][1], interval[0])]
    if chain := read_chain(piece):
        return _chain_spans(*chain)
    if single := re.fullmatch(rf"({VARIABLE}) ?= ?([^=]+)", piece):
        return [Span(single[2], single[2], "[]", single[1])]
    return []


def _without(spans: list[Span], points: list[str]) -> list[Span]:
    """Cuts points out of one span. The result is empty unless it is plain that each lies inside."""
    if len(spans) != 1:
        return []
    [span] = spans
    ends = [span.low, *sorted(points, key=lambda point: _size(point) or 0), span.high]
    sizes = list(map(_size, ends))
    rising = all(a is not None and b is not None and a < b for a, b in pairwise(sizes))
    if not rising and ends != [_BELOW, points[0], _ABOVE]:
        return []
    brackets = span.brackets[0] + ")(" * len(points) + span.brackets[1]
    return [
        Span(*pair, brackets[2 * at : 2 * at + 2], span.variable) for at, pair in enumerate(pairwise(ends))
    ]


def _size(end: str) -> float | Fraction | None:
    number = read_number(end)
    return number.value if number else {_BELOW: -math.inf, _ABOVE: math.inf}.get(end.lstrip("+"))


def _chain_spans(terms: list[str], strict: list[bool]) -> list[Span]:
    is_variable = [bool(re.fullmatch(VARIABLE, term)) for term in terms]
    if is_variable == [True, False]:
        terms, strict = [_BELOW, *terms], [True, *strict]
    elif is_variable == [False, True]:
        terms, strict = [*terms, _ABOVE], [*strict, True]
    elif len(terms) != 3 or not is_variable[1]:
        return []
    brackets = ("(" if strict[0] else "[") + (")" if strict[1] else "]")
    return [Span(terms[0], terms[2], brackets, terms[1])]
