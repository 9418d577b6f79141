"""This module compares expressions by their values at fixed points, to 45 digits. Only the worker imports it.

That is quicker than simplifying, and unlike a fixed number of decimal places it tells tiny values apart.
"""

import random
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from math_verify import verify

from offbeat.rewards.maths.latex import parse
from offbeat.rewards.maths.notation import DEGREES
from offbeat.rewards.maths.numbers import is_rounded_answer, is_rounded_gold, read_number

DIGITS = 60
TOLERANCE = sympy.Float("1e-45")
LARGEST_EXPONENT = 10**6
COUNTING_VARIABLES = "kmn"  # they only take whole values, as in (-1)^n or the floor of n/2
# Per point, the range of its values. Small ones suit arcsin, and negative ones tell |x| from x.
_RANGES = [(0, 1), (1, 4), (-3, 0), (0, 1), (4, 20), (-20, 20), (1, 4), (4, 20)]


class TooLarge(Exception):
    """Working out the value would exhaust time or memory."""


@lru_cache(maxsize=4096)
def same_value(answer: str, gold: str) -> bool:
    """Compares two expressions. A degree or percent sign on one side only may be left out, and 30° is also π/6."""
    bare, bare_gold = answer.rstrip(f"{DEGREES}% "), gold.rstrip(f"{DEGREES}% ")
    if answer[len(bare) :].strip() == gold[len(bare_gold) :].strip():
        return _same_expression(bare, bare_gold)
    only_one_has_it = bare == answer or bare_gold == gold
    return _same_expression(answer, gold) or (only_one_has_it and _same_expression(bare, bare_gold))


def proportional(answer: Sequence[str], gold: Sequence[str], same_sign: bool = False) -> bool:
    """Says whether two relations, each given by its two sides, differ only by a constant factor."""
    difference, gold_difference = _difference(answer), _difference(gold)
    if difference is None or gold_difference is None or not gold_difference.free_symbols:
        return False
    ratios = [a / b for a, b in _samples(difference, gold_difference) if b != 0]
    if len(ratios) < 2 or ratios[0] == 0 or (same_sign and not ratios[0].is_positive):
        return False
    return all(_equal(ratio, ratios[0]) for ratio in ratios[1:])


def solves_for_y(answer: str, gold: Sequence[str]) -> bool:
    """Says whether the answer is the one function of x that the gold curve defines, as `6/x` is for `xy = 6`."""
    curve, function = _difference([gold[0], gold[-1]]), _expression(answer)
    if curve is None or function is None or {str(symbol) for symbol in curve.free_symbols} != {"x", "y"}:
        return False
    line = curve.doit().as_poly(sympy.Symbol("y"))
    if line is None or line.degree() != 1:
        return False
    slope, offset = line.all_coeffs()
    return _agree(function, -offset / slope)


def _same_expression(answer: str, gold: str) -> bool:
    left, right = _expression(answer), _expression(gold)
    if left is None or right is None or right.has(sympy.zoo, sympy.nan):  # the parser makes 1/0 and 2/0 alike
        return False
    if left == right or _agree(left, right):
        return True
    number, gold_number = read_number(answer), read_number(gold)
    if gold_number and not gold_number.unit and (exact := _as_fraction(left)) is not None:
        return is_rounded_gold(gold_number, exact)
    if number and not number.unit and (exact := _as_fraction(right)) is not None:
        return is_rounded_answer(number, exact)
    # Unknown functions and the like have no values to compare, which leaves math-verify's algebra.
    has_values = any(_samples(left, right))
    return not has_values and bool(right.free_symbols) and verify(right, left, timeout_seconds=None)


def _expression(text: str) -> Any:
    parsed = parse(text)
    if not isinstance(parsed, sympy.Expr):
        return None
    _refuse_huge_powers(parsed)
    exact = {number: sympy.Rational(str(number)) for number in parsed.atoms(sympy.Float)}
    constants = {"i": sympy.I, "e": sympy.E}
    plain = {symbol: constants.get(symbol.name, sympy.Symbol(symbol.name)) for symbol in parsed.free_symbols}
    return parsed.xreplace(exact | plain)


def _refuse_huge_powers(expression: Any) -> None:
    for node in sympy.postorder_traversal(expression):  # innermost first, so each check is itself cheap
        is_power = node.is_Pow and node.base not in (1, -1, sympy.I, -sympy.I)
        size = node.exp if is_power else node.args[0] if isinstance(node, sympy.factorial) else sympy.S.Zero
        if size.is_number and size.evalf().is_finite and abs(size.evalf()) > LARGEST_EXPONENT:
            raise TooLarge


def _difference(sides: Sequence[str]) -> Any:
    left, right = (_expression(side) for side in sides)
    return None if left is None or right is None else left - right


def _agree(left: Any, right: Any) -> bool:
    matches = 0
    for a, b in _samples(left, right):
        if not _equal(a, b):
            return False
        matches += 1
    return matches >= (2 if left.free_symbols | right.free_symbols else 1)


def _samples(left: Any, right: Any) -> Iterator[tuple[Any, Any]]:
    """Yields both values at each point where both are defined. Roots and logarithms of negatives are not."""
    symbols = sorted(left.free_symbols | right.free_symbols, key=str)
    may_be_complex = not symbols or left.has(sympy.I) or right.has(sympy.I)
    for index in range(len(_RANGES) if symbols else 1):
        point = {symbol: _coordinate(symbol.name, index) for symbol in symbols}
        values = _evaluate(left, point), _evaluate(right, point)
        if all(value is not None and (may_be_complex or value.is_real) for value in values):
            yield values


def _coordinate(name: str, index: int) -> Any:
    draw = random.Random(f"{name} {index}")
    if name in COUNTING_VARIABLES:
        return sympy.Integer(12 * draw.randint(0, 2) + index + 2)  # both parities, and every remainder by 4
    low, high = _RANGES[index]
    return sympy.Rational(draw.randint(1009 * low + 1, 1009 * high - 1), 1009)


def _evaluate(expression: Any, point: dict[Any, Any]) -> Any:
    """Returns the value at a point as a rational if it is one, or else a float, or None if it is not finite."""
    floats = {
        symbol: value if value.is_Integer else value.evalf(2 * DIGITS) for symbol, value in point.items()
    }
    binds_variables = expression.has(sympy.Sum, sympy.Product, sympy.Integral, sympy.Derivative, sympy.Limit)
    value = (expression.subs(floats) if binds_variables else expression.xreplace(floats)).doit()
    value = value if value.is_Rational else value.evalf(DIGITS)
    return value if all(part.is_Number and part.is_finite for part in value.as_real_imag()) else None


def _equal(a: Any, b: Any) -> bool:
    if a.is_Rational and b.is_Rational:
        return bool(a == b)
    gap = abs((a - b).evalf(DIGITS))
    if a == 0 or b == 0:  # a relative test cannot tell rounding error from a value here
        return bool(gap < TOLERANCE**2)
    return bool(gap <= TOLERANCE * abs(b.evalf(DIGITS)))


def _as_fraction(expression: Any) -> Fraction | None:
    value = None if expression.free_symbols else _evaluate(expression, {})
    return Fraction(str(value)) if value is not None and value.is_real else None
