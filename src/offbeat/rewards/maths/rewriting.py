"""This module rewrites an answer and its gold so that they can be compared: dots are filled, parameters renamed."""

import re
from collections.abc import Iterator

from offbeat.rewards.maths.brackets import depths

_DOTS = re.compile(r"\\[cl]?dots[bc]?(?![a-z])|\.\.\.")
_LETTER = r"(?<![\\a-zA-Z]){}(?![a-zA-Z])"
_ANY_INTEGER = re.compile(
    r"(?:,|\\text\{|where|for|some|any|all|each|an?|[ }(])*+"
    r"(?:integers?[ }]*+([a-z])\b|([a-z]) ?\\in ?(?:\\mathbb ?\{Z\}|Z\b))[ })]*+$"
)
_LENGTHS = (5, 6)  # at which two sums with dots must agree, one of either parity


def renamings(answer: str, gold: str) -> Iterator[tuple[str, str]]:
    """Yields the pair with the answer's free parameter named as the gold's, as `n\\pi` is the family `k\\pi`.

    A letter is such a parameter if either side says that it is any integer, or if it counts multiples of π.
    """
    said = [_ANY_INTEGER.search(text) for text in (answer, gold)]
    answer, gold = (_ANY_INTEGER.sub("", text) for text in (answer, gold))
    own, wanted = (
        set(re.findall(_LETTER.format("[a-z]"), text.rpartition("=")[2])) for text in (answer, gold)
    )
    if len(own - wanted) == len(wanted - own) == 1:
        [old], [new] = own - wanted, wanted - own
        declared = {found[1] or found[2] for found in said if found}
        if declared & {old, new} or ("\\pi" in gold and {old, new} <= set("kmn")):
            yield re.sub(_LETTER.format(old), new, answer), gold
    elif any(said):
        yield answer, gold


def written_out(answer: str, gold: str) -> list[tuple[str, str]]:
    """Writes out sums and products with dots at a few lengths: `a_1 + \\cdots + a_n` at 3 is `a_1 + a_2 + a_3`."""
    ends = set(re.findall(r"_\{?([kmnN])(?:[-+]\d)?(?![a-zA-Z])", gold))
    if len(ends) != 1 or not (_DOTS.search(answer) and _DOTS.search(gold)):
        return []
    [end] = ends
    return [(_filled(answer, end, length), _filled(gold, end, length)) for length in _LENGTHS]


def _filled(text: str, end: str, length: int) -> str:
    def index(found: re.Match[str]) -> str:
        return f"_{{{found[1] or found[2] or length + int(found[3] or 0)}}}"

    text = re.sub(rf"_(?:(\d)|\{{(\d+)\}}|\{{{end}([-+]\d)?\}}|{end})", index, text)
    text = re.sub(_LETTER.format(end), f"({length})", text)
    for dots in reversed(list(_DOTS.finditer(text))):
        before, after = text[: dots.start()].rstrip(), text[dots.end() :].lstrip()
        is_sum = before.endswith("+") and after.startswith("+")
        before, after = (
            re.sub(r"(\+|\\cdot|\\times)$", "", before),
            re.sub(r"^(\+|\\cdot|\\times)", "", after),
        )
        first, last = (
            _first_term(before.rstrip()[::-1], is_sum, -1)[::-1],
            _first_term(after.lstrip(), is_sum, 1),
        )
        if (between := _between(first.strip(), last.strip())) is not None:
            text = (" + " if is_sum else " \\cdot ").join([before, *between, after])
    return text


def _first_term(text: str, is_sum: bool, direction: int) -> str:
    """Returns the term or factor that text starts with. With direction -1, the text is written backwards."""
    for at, depth in enumerate(depths(text)):
        if depth * direction < 0 or (depth == 0 and text[at] in ("+-=" if is_sum else "+-= ")):
            return text[:at]
        if depth == 0 and not is_sum and text[at] in "()":
            return text[: at + 1]
    return text


def _between(first: str, last: str) -> list[str] | None:
    """Lists the terms between two that differ only in one index, or returns None if they differ otherwise."""
    starts, stops = (re.split(r"(\d+)", re.sub(r"(?<![a-z]) ", "", term)) for term in (first, last))
    changes = {(a, b) for a, b in zip(starts, stops, strict=False) if a != b}
    if len(starts) != len(stops) or len(changes) != 1 or not all(map(str.isdigit, ends := changes.pop())):
        return None
    start, stop = map(int, ends)
    step = 1 if start < stop else -1
    return [
        "".join(a if a == b else str(index) for a, b in zip(starts, stops, strict=True))
        for index in range(start + step, stop, step)[: max(_LENGTHS)]
    ]
