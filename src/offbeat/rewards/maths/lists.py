"""This module splits an answer into the values that it lists."""

import re
from itertools import product

from offbeat.rewards.maths.brackets import find_outside, split_outside, unwrap

MAX_SIGN_CHOICES = 4

_GROUPED_DIGITS = r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)"
_PLUS_MINUS = re.compile(r"\\pm(?![a-z])")
_MINUS_PLUS = re.compile(r"\\mp(?![a-z])")
_MATRIX = re.compile(r"[(\[]?\s*\(\\begin\{matrix\}((?:(?!\\begin).)*)\\end\{matrix\}\)\s*[)\]]?")


def split_items(text: str) -> list[str]:
    """Lists an answer's values: `\\{1,250, 2 \\pm x\\}` gives `1250`, `2 + x` and `2 - x`."""
    if (wrapped := unwrap(text)) and wrapped[0] == "{}" and not re.search(r"\||:|\\mid", wrapped[1]):
        return split_items(wrapped[1]) if wrapped[1] else ["\\emptyset"]
    for number in reversed(find_outside(text, _GROUPED_DIGITS)):  # inside brackets, (3,105) is a pair
        text = text[: number.start()] + number[0].replace(",", "") + text[number.end() :]
    return [choice for item in split_outside(text, "[,;]") if item for choice in _sign_choices(item)]


def _sign_choices(item: str) -> list[str]:
    if _MINUS_PLUS.search(item):  # the signs then go together
        return [_MINUS_PLUS.sub(b, _PLUS_MINUS.sub(a, item)) for a, b in ("+-", "-+")]
    first, *rest = _PLUS_MINUS.split(item)
    if len(rest) > MAX_SIGN_CHOICES:
        return [item]
    return [
        first + "".join(sign + part for sign, part in zip(signs, rest, strict=True))
        for signs in product("+-", repeat=len(rest))
    ]


def read_tuple(item: str) -> tuple[str, list[str]] | None:
    """Returns the brackets and entries of a tuple, interval or vector. A matrix is read as a tuple of rows."""
    if matrix := _MATRIX.fullmatch(item):
        rows = [row.split("&") for row in matrix[1].split("\\\\") if row.strip()]
        if len(rows) == 1 or all(len(row) == 1 for row in rows):
            return "()", [entry.strip() for row in rows for entry in row]
        return "()", [f"({','.join(row)})" for row in rows]
    if (wrapped := unwrap(item)) and len(entries := split_outside(wrapped[1], ",")) > 1:
        return wrapped[0], entries
    return None
