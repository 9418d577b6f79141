"""This module writes numbers that are given in words, or partly so, in digits."""

import re
from decimal import Decimal
from itertools import pairwise

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_SMALL.split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_VALUES |= {digit: value for value, digit in enumerate("零一二三四五六七八九")} | {"两": 2}
_POWERS = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_POWERS |= {"十": 1, "百": 2, "千": 3, "万": 4, "萬": 4, "亿": 8, "億": 8}

# 千克 and 千米 are the kilogram and the kilometre.
SCALE = (
    r"(?:(?:hundred|thousand|lakh|million|crore|billion|trillion)s?\b|[万萬亿億]|千(?![克米瓦卡])|百(?!分))"
)
_DIGITS = r"\d{1,30}+(?:,\d{3})*+(?:\.\d+)?+"
_SCALED = re.compile(
    rf"(?<![\d.,/^_])(?:{_DIGITS}(?:[\s~$]|\\[ ,;)]|\\(?:text\w*|mathrm)\{{)*+(?:{SCALE} ?){{1,3}}+){{1,4}}+",
    re.IGNORECASE,
)
_WORD = "|".join(sorted(_VALUES | _POWERS, key=len, reverse=True))
_SPELLED = re.compile(
    rf"(?:\\text\w*\{{)? ?(negative |minus )?(half )?(?:a )?((?:(?:{_WORD})(?: and | |-|, )?){{1,20}}+)\}}?",
    re.IGNORECASE,
)


def scaled_in_digits(text: str) -> str:
    """Multiplies out each number that a word scales: `$1.5 million in all` gives `$1500000 in all`."""

    def digits(found: re.Match[str]) -> str:
        between = re.sub(rf"{_DIGITS}|{SCALE}|\s", "", found[0], flags=re.IGNORECASE)  # such as `\text{`
        return f"{_value(found[0]):f}{between} "

    if text.isascii() and not any(map(text.lower().__contains__, _POWERS)):  # far quicker than the pattern
        return text
    return re.sub(r"\\text\w*\{ *\}", "", _SCALED.sub(digits, text))


def spelled_in_digits(text: str) -> str:
    """Returns an answer that is one number in words as digits, and any other as it is: `twenty-one` gives `21`."""
    found = _SPELLED.fullmatch(text)
    if found is None:
        return text
    values = [_VALUES.get(word) for word in re.findall(_WORD, found[3].lower())]
    # "twenty one" is a number, and "one and two" is a list.
    for first, second in pairwise(values):
        if (
            first
            and second is not None
            and not (first >= 20 and second < 10 and " and " not in found[3][-10:])
        ):
            return text
    return f"{'-' if found[1] else ''}{_value(found[3]) / (2 if found[2] else 1):f}"


def _value(text: str) -> Decimal:
    """Adds up a number's parts. A scale multiplies the smaller parts before it: 2 hundred 5 thousand is 205,000."""
    parts: list[Decimal] = []
    for word in re.findall(f"{_DIGITS}|{_WORD}", text.lower()):
        if word in _POWERS:
            scale, smaller = Decimal(10) ** _POWERS[word], parts[-1:]
            del parts[-1:]
            while parts and parts[-1] < scale:
                smaller.append(parts.pop())
            parts.append(sum(smaller or [Decimal(1)]) * scale)
        else:
            parts.append(Decimal(_VALUES.get(word, word.replace(",", ""))))
    return sum(parts, Decimal(0)).normalize()
