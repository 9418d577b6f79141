"""This module parses LaTeX into sympy with math-verify's parser. Only the worker imports it."""

import contextlib
import re
from functools import lru_cache
from typing import Any

import sympy
from antlr4 import PredictionMode
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from sympy.parsing import sympy_parser

from offbeat.rewards.maths.brackets import split_outside
from offbeat.rewards.maths.notation import DEGREES

# R and r are different lengths. Mixed numbers are rewritten below, since the parser also reads 4(3) as one.
_CONVERSION = ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<![\d.^_])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1+\2)"),
        (r"(?<![\w.^_])(\d+) ?\(", r"\1\\cdot ("),
        (rf"([\d.]+) ?{DEGREES}", r"(\\frac{\1\\pi}{180})"),
        (r"(?<=\d)[eE]([-+]?\d+)(?![\w.])", r"\\cdot 10^{\1}"),
        (r"(?<![\\a-zA-Z_^])([a-zA-Z]*[a-eh-z]) ?\(", r"\1\\cdot ("),  # a(b + c) is a product; f(x) is not
        (r"\\([a-z]+)\\cdot \(", r"\\\1("),
        # Left alone, the argument of \sin x would run on through all the factors that follow.
        (
            r"(\\(?:sin|cos|tan|cot|sec|csc|ln)(?:\^\{\d\})?) (\d* ?(?:[a-z]|\\theta|\\alpha))(?![\w^/])",
            r"\1(\2)",
        ),
        (r"\+ ?\\infty", r"\\infty"),
        (r"^\+", ""),
        ("%", r"\\%"),
    ]
]


class _QuickConverter(_Latex2Sympy):
    """This parses with ANTLR's quick prediction, which gives the same tree as the full one, or else fails."""

    def create_parser(self, latex_str: str) -> Any:
        parser = super().create_parser(latex_str)
        parser._interp.predictionMode = PredictionMode.SLL
        return parser


@lru_cache(maxsize=4096)
def parse(text: str) -> Any:
    """Returns the unevaluated expression, or None unless all of the text parses."""
    if len(ratio := split_outside(text, ":")) == 2:
        text = f"\\frac{{{ratio[0]}}}{{{ratio[1]}}}"
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    for converter in (_QuickConverter, _Latex2Sympy):
        with contextlib.suppress(Exception):  # the parser raises bare Exceptions
            return converter(None, None, False, config=_CONVERSION).parse(text)
    return None


def forbid_eval() -> None:
    """Lets only numerals and bare words reach `eval`, with which sympy turns strings into expressions.

    A word is only looked up, and sympy needs that for its own imports.
    """
    to_python = sympy_parser.stringify_expr

    def literals_only(text: str, *arguments: Any) -> str:
        if not re.fullmatch(r"[-+\d.eE/ ]+|[A-Za-z]\w*", text):
            raise sympy.SympifyError(text)
        return to_python(text, *arguments)

    sympy_parser.stringify_expr = literals_only
