"""This module notices an answer that has the gold's number in another unit, such as `5 m` for `5 cm`."""

import re
import unicodedata

from offbeat.rewards.maths.notation import TEXT_COMMAND

_PREFIXES = {"": "", "k": "kilo", "d": "deci", "c": "centi", "m": "milli", "μ": "micro", "n": "nano"}
_METRIC = {"m": "meter metre", "g": "gram", "l": "liter litre", "s": "second sec", "mol": "mole"}
_METRIC |= {
    "j": "joule",
    "w": "watt",
    "v": "volt",
    "n": "newton",
    "pa": "pascal",
    "hz": "hertz",
    "cal": "calorie",
}
_OTHERS = (
    "in inch inches, ft foot feet, yd yard, mi mile, acre, ha hectare, oz ounce, lb pound, ton tonne, gal gallon, "
    "qt quart, pint, cup, min minute, h hr hour, day, week, month, yr year, dollar usd, cent, euro, "
    "°c celsius, °f fahrenheit, kelvin, rad radian"
)
_UNITS = {
    form: names[0]
    for names in [
        *(
            [short + symbol, *(long + word for word in words.split())]
            for symbol, words in _METRIC.items()
            for short, long in _PREFIXES.items()
        ),
        *map(str.split, _OTHERS.split(",")),
    ]
    for name in names
    for form in (name, name + "s" * (len(name) > 1))
}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\$ ?([\d.,]*\d)", r"\1 dollars"),
        (r"\^ ?\{? ?\\circ ?\}?|\bdegrees?\b", "°"),
        (rf"{TEXT_COMMAND}|\\[,;:! )\]]|\\cdot|[~$*]", " "),
        (r"\^ ?\{(-?\d)\}", r"^\1"),
        (r"[{}\s]+", " "),
        (r"\\mu ?", "μ"),
        (r"° ?(?=celsius|fahrenheit)|(?<=°) ", ""),
        (r"(?<![a-z])km?ph\b", "km/h"),
        (r"(?<![a-z])mph\b", "mi/h"),
    ]
]
_NAME = rf"(?:{'|'.join(sorted(_UNITS, key=len, reverse=True))})(?![a-z])"
_UNIT = (
    rf" ?(?!in [^\W_])(?P<shape>square |sq\.? |cubic |cu\.? )?(?P<name>{_NAME})(?P<power> ?\^?[23]| squared| cubed)?"
    rf"(?:(?: ?/ ?| per | an? | (?=\w+ ?\^-))(?P<per>{_NAME})(?: ?\^?-?\d)?)?"
)
_AFTER_VALUE = re.compile(rf"(?:(?<=[\d)])|(?<=\\pi)){_UNIT}(?= ?(?:$|[.,;)]|[a-z]{{2}}))")
_ALGEBRA = re.compile(r"[+(]|\w ?-|\\frac.*(?<![\\a-z])[a-z](?![a-z]).*\d")

Unit = tuple[str, int, str | None]  # km^2/h is ("km", 2, "h")


def has_other_unit(answer: str, gold: str, response: str) -> bool:
    """Says whether the answer, or the words after it in the response, name a unit and the gold names only others."""
    if not (wanted := _units(gold)):
        return False
    given = _units(answer)
    if not given and (mentions := list(re.finditer(rf"(?<![\d.]){re.escape(answer)}(?!\.?\d)", response))):
        following = re.match(_UNIT, _plain(response[mentions[-1].end() :][:60].partition("\n")[0]))
        given = [_read(following)] if following else []
    return not all(any(_agree(unit, other) for other in wanted) for unit in given)


def _units(text: str) -> list[Unit]:
    # In `2s + 3m`, the letters are variables.
    letters_are_units = re.search(TEXT_COMMAND, text) or not _ALGEBRA.search(text)
    return [
        _read(unit) for unit in _AFTER_VALUE.finditer(_plain(text)) if letters_are_units or unit["name"][1:]
    ]


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).lower()
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _read(unit: re.Match[str]) -> Unit:
    power = f"{unit['shape'] or ''}{unit['power'] or ''}"
    return _UNITS[unit["name"]], 3 if re.search("3|cu", power) else 2 if power else 1, _UNITS.get(unit["per"])


def _agree(unit: Unit, other: Unit) -> bool:
    """Compares two units. A rate may go without saying, so `dollars` agrees with `dollars per hour`."""
    return unit[:2] == other[:2] and (unit[2] == other[2] or None in (unit[2], other[2]))
