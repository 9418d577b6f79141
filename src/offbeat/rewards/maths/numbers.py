"""This module reads plain numbers exactly and without sympy, and says when two are the same answer."""

import re
from dataclasses import dataclass
from fractions import Fraction

from offbeat.rewards.maths.notation import DEGREES

GOLD_DIGITS = 3  # significant digits from which a decimal gold may be a rounded value
ANSWER_DIGITS = 6  # and from which a decimal answer may stand for an exact gold

_DECIMAL = r"(?:\d++(?:\.\d*+)?|\.\d++)"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:"
    rf"(?P<digits>{_DECIMAL})"
    rf"(?:[eE](?P<e>[-+]?\d{{1,3}})| ?(?:\\times|\\cdot|\*) ?10\^\{{(?P<ten>[-+]?\d{{1,3}})\}})?"
    rf"|(?:(?P<whole>\d++) ?)?\\frac ?\{{ ?(?P<top>-?{_DECIMAL}) ?\}} ?\{{ ?(?P<bottom>-?{_DECIMAL}) ?\}}"
    rf"|(?:(?P<whole_2>\d++) )?(?P<top_2>{_DECIMAL}) ?/ ?(?P<bottom_2>{_DECIMAL})"
    rf"|(?P<head>\d*+\.\d*+)\\overline ?\{{(?P<period>\d++)\}}"
    rf") ?(?P<unit>[%{DEGREES}]|_\{{?\d++\}}?)?"
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?:\.\d+)?")
_OPERAND = r"\(*+-?\d++(?:,\d{3})*+(?:\.\d++)?+\)*+"
_ARITHMETIC = re.compile(
    rf"{_OPERAND}(?: ?+(?:[-+*x×÷−]|\\times|\\cdot|\\div|/ )?+ ?+{_OPERAND})++ ?(?:[-+*×=] ?\??)?"
)

NUMBER_IN_TEXT = re.compile(
    r"(?:(?<![\w)}] )(?<![\w)}])-|(?<=[a-z]{2} )-)?"
    r"(?:\\frac\{-?\d+\}\{\d+\}|(?<![\w.^])(?<![\^_]\{)(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/\d+)?)"
)


@dataclass(frozen=True)
class Number:
    value: Fraction
    unit: str = ""  # "%", "°", a base such as "_8", or none
    last_place: Fraction | None = None  # 1/100 for 3.14; None unless it is written with a decimal point

    def rounds(self, exact: Fraction, digits: int) -> bool:
        """Says whether this number is `exact` after rounding, and has at least `digits` significant digits."""
        if self.last_place is None or abs(self.value) < self.last_place * 10 ** (digits - 1):
            return False
        return abs(self.value - exact) <= self.last_place / 2


def read_number(text: str) -> Number | None:
    """Reads an integer, decimal, fraction, mixed number, repeating decimal or scientific notation, if it is one."""
    if _THOUSANDS.fullmatch(text):
        text = re.sub("[, ]", "", text)
    match = _NUMBER.fullmatch(text) if len(text) < 1000 else None
    if match is None:
        return None
    try:
        size, last_place = _magnitude(match)
    except ZeroDivisionError:
        return None
    return Number(
        -size if match["sign"] == "-" else size, re.sub("[{}]", "", match["unit"] or ""), last_place
    )


def _magnitude(match: re.Match[str]) -> tuple[Fraction, Fraction | None]:
    if digits := match["digits"]:
        scale = Fraction(10) ** int(match["e"] or match["ten"] or 0)
        places = len(digits.partition(".")[2])
        return Fraction(digits) * scale, scale / 10**places if places else None
    if period := match["period"]:
        shift = 10 ** len(match["head"].partition(".")[2])
        return Fraction(f"0{match['head']}") + Fraction(int(period), (10 ** len(period) - 1) * shift), None
    fraction = Fraction(match["top"] or match["top_2"]) / Fraction(match["bottom"] or match["bottom_2"])
    return int(match["whole"] or match["whole_2"] or 0) + fraction, None


def same_number(answer: Number, gold: Number) -> bool:
    """Says whether two numbers agree. A unit that only one side has may be left out, and 62.5% is also 5/8."""
    if answer.unit and gold.unit and answer.unit != gold.unit:
        return False
    if (answer.unit == "%") != (gold.unit == "%") and _same_size(_as_share(answer), _as_share(gold)):
        return True
    return _same_size(answer, gold)


def _as_share(number: Number) -> Number:
    if number.unit != "%":
        return number
    return Number(number.value / 100, last_place=number.last_place and number.last_place / 100)


def _same_size(answer: Number, gold: Number) -> bool:
    if answer.value == gold.value:
        return True
    return is_rounded_gold(gold, answer.value) or is_rounded_answer(answer, gold.value)


def is_rounded_gold(gold: Number, exact: Fraction) -> bool:
    """Says whether the gold is `exact` rounded, as 6.67 is 20/3. Whole eighths, as in 1.25 or 27.0, are exact."""
    return (gold.value * 8).denominator != 1 and gold.rounds(exact, GOLD_DIGITS)


def is_rounded_answer(answer: Number, exact: Fraction) -> bool:
    """Says whether an answer is `exact` rounded finely enough: 0.333333 stands for 1/3, but 0.33 does not."""
    return answer.rounds(exact, ANSWER_DIGITS)


def is_unworked_arithmetic(text: str) -> bool:
    """Says whether text is a sum left undone, such as `34 + 8`, which equals 42 but only restates the question."""
    return read_number(text) is None and bool(_ARITHMETIC.fullmatch(text))
