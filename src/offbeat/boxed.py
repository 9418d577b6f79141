"""This module finds where a LaTeX box ends, in a gold answer or in a response."""

import re

_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace is matched whole, and so not counted


def box_content(text: str, start: int) -> str | None:
    """Returns what the brace at `start` encloses, or None if it never closes: `{a{b}} c` gives `a{b}`."""
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return text[start + 1 : brace.start()]
    return None
