"""This module splits text without cutting through brackets."""

import re
from itertools import accumulate

_OPENING, _CLOSING = "([{", ")]}"


def depths(text: str) -> list[int]:
    """Returns the bracket depth after each character. All kinds count alike, because of intervals like `(0, 1]`."""
    return list(accumulate((character in _OPENING) - (character in _CLOSING) for character in text))


def split_outside(text: str, separator: str) -> list[str]:
    """Splits text at separators outside brackets: `"(1, 2), 3"` at `","` gives `["(1, 2)", "3"]`."""
    cuts = find_outside(text, separator)
    starts, ends = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), len(text)]
    return [text[start:end].strip() for start, end in zip(starts, ends, strict=True)]


def find_outside(text: str, pattern: str) -> list[re.Match[str]]:
    matches = list(re.finditer(pattern, text))
    depth_before = [0, *depths(text)] if matches else []
    return [match for match in matches if depth_before[match.start()] <= 0]


def unwrap(text: str) -> tuple[str, str] | None:
    """Splits off brackets that hold all of the text, or returns None: `"(0, 1]"` gives `("(]", "0, 1")`."""
    text = text.removeprefix("\\") if text.startswith("\\{") else text
    if len(text) < 2 or text[0] not in _OPENING or text[-1] not in _CLOSING or min(depths(text)[:-1]) < 1:
        return None
    return text[0] + text[-1], text[1:-1].removesuffix("\\").strip()
