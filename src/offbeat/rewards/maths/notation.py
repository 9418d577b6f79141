"""This module rewrites the many ways of typing the same mathematics as one plain LaTeX."""

import re
import unicodedata

from offbeat.rewards.maths.languages import in_english
from offbeat.rewards.maths.number_words import scaled_in_digits, spelled_in_digits

MAX_ANSWER_LENGTH = 2000
MAX_NESTING = 40

DEGREES = "°"
TEXT_COMMAND = r"\\(?:text(?:rm|bf|it|normal|sf|tt)?|mbox|mathrm)"

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("−–—", "-"),
        **dict.fromkeys("×·⋅", r"\times "),
        **dict.fromkeys("≤⩽", r"\le "),
        **dict.fromkeys("≥⩾", r"\ge "),
        **dict.fromkeys("€£¥₹", ""),
        **{"π": r"\pi ", "∞": r"\infty ", "∪": r"\cup ", "∈": r"\in ", "≠": r"\ne ", "≈": r"\approx "},
        **{"±": r"\pm ", "∓": r"\mp ", "÷": r"\div ", "√": r"\sqrt ", "∅": r"\emptyset ", "∀": r"\forall "},
        **{"α": r"\alpha ", "β": r"\beta ", "θ": r"\theta ", "λ": r"\lambda ", "ℝ": r"\mathbb{R}"},
        **{"º": DEGREES, "、": ",", "\n": " "},
    }
)
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_CIRCLED = re.compile("(?<=[①-⑳]) ?(?=[①-⑳])")  # they number statements, so ②③ is a list
_SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁻]+")

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:\{,\}|,\\!\s*|\\[,; ])(?=\d{3}(?!\d))", ""),  # thousands
        (r"(?<=[}c]\{)(\d{1,3}),(\d{3})(?:,(\d{3}))?(?=\})", r"\1\2\3"),  # the same, inside a \frac
        (r"\\\\", "\0"),  # a matrix's row break must not be read as the start of a command
        (r"\\?\$|\\[()\[\]]", " "),
        (r"\\(?:left|right)\.|\\(?:left|right|[bB]igg?[lr]?|displaystyle|boxed|fbox)(?![a-zA-Z])", ""),
        (r"\\[,;:! ]|\\phantom\s*(?:\{[^{}]*\}|\S)|\\q?quad|~", " "),
        (r"\\(?:mathbf|boldsymbol|mathit|bm)\s*\{([^{}]*)\}", r"{\1}"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\[dt]binom", r"\\binom"),
        (r"\\lbrace", r"\\{"),
        (r"\\rbrace", r"\\}"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\(?:leq(?:slant)?)(?![a-z])|<=", r"\\le "),
        (r"\\(?:geq(?:slant)?)(?![a-z])|>=", r"\\ge "),
        (r"\\neq|\\not\s*=", r"\\ne "),
        (r"\\lt(?![a-z])", "<"),
        (r"\\gt(?![a-z])", ">"),
        (r"\\varnothing", r"\\emptyset"),
        (r"\+/-", r"\\pm "),
        (rf"\^\s*(?:\\circ|\{{\s*\\circ\s*\}})|\\degree|{TEXT_COMMAND}\s*\{{\s*deg(?:rees?)?\s*\}}", DEGREES),
        (r"(?<=\d) ?deg(?:rees?)?\b", DEGREES),
        (rf"\\%|{TEXT_COMMAND}\s*\{{\s*(?:percent|\\%)\s*\}}|(?<=\d) ?percent\b", "%"),
        (rf"(?<=\d)(?:\^\{{?)?{TEXT_COMMAND}\{{(?:st|nd|rd|th)\}}(?:\}}(?!\S))?", ""),  # ordinals
        (r"(?<=\d)(?:\^\{(?:st|nd|rd|th)\}|(?:st|nd|rd|th)\b)", ""),
        (r"(?<![\\a-zA-Z{])(sqrt|pi|sin|cos|tan|ln|log)(?![a-zA-Z])", r"\\\1"),
        (r"(?<![\\a-zA-Z{])(?:inf|infinity)\b", r"\\infty"),
        (r"\\sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\\sqrt\s+(\d+)", r"\\sqrt{\1}"),
        (r"\\sqrt\s*(\\[a-z]+(?![a-z{])|\w)", r"\\sqrt{\1}"),
        (r"\\frac\s*(\d|[a-z]|\\pi)", r"\\frac{\1}"),
        (r"(\\frac\s*\{[^{}]*\})\s*(\d|[a-z]|\\pi)", r"\1{\2}"),
        (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
        (r"\^\(([^()]*)\)", r"^{\1}"),
        (r"\^(-?\d+)", r"^{\1}"),
        (r"<sup>([^<]*)</sup>", r"^{\1}"),
        (r"\\begin\{(?:[pb]?matrix|array\}\{[lcr]+)\}", r"(\\begin{matrix}"),
        (r"\\end\{(?:[pb]?matrix|array)\}", r"\\end{matrix})"),
        (r"\s+", " "),
        (r"(?<=\d) ?\^ ?$", ""),  # what is left of `^\circ` in a damaged gold
        ("\0", r"\\\\"),
    ]
]


def standardise(text: str) -> str:
    """Rewrites text as plain LaTeX: `$\\left(\\dfrac12, π\\right)$.` gives `(\\frac{1}{2}, \\pi )`."""
    text = scaled_in_digits(text)
    if not text.isascii():
        text = in_english(_from_unicode(_CIRCLED.sub(",", text)))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return spelled_in_digits(text.strip(" *").rstrip(".,; "))


def _from_unicode(text: str) -> str:
    def narrow(part: str) -> str:
        return unicodedata.normalize("NFKC", part.translate(_SYMBOLS)).translate(_SYMBOLS)

    text = _SUPERSCRIPT.sub(lambda match: f"^{{{narrow(match[0])}}}", text)
    text = _VULGAR_FRACTION.sub(lambda match: "\\frac{{{}}}{{{}}}".format(*narrow(match[0]).split("⁄")), text)
    return re.sub(r"\d", lambda digit: str(int(digit[0])), narrow(text))  # Arabic or Devanagari digits


def strip_spaces(text: str) -> str:
    """Removes all spaces but those between digits, since `4 2` is not `42`."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
