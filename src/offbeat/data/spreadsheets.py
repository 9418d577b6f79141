"""This module detects numbers that a spreadsheet has mangled, which would silently become wrong golds."""

import re
from collections.abc import Sequence

from offbeat.errors import InputError
from offbeat.records import Problem

_FROM_SPREADSHEET = re.compile(r"\.(csv|tsv|xlsx)\b", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([./]\d+)?")
_AMBIGUITIES = {
    r"[-+]?\d+([. ]\d{3})*,\d+": "could be one number or two. Write it as 2.5 for one, or 2, 5 for two",
    r"[-+]?\d{1,3}( \d{3})+(\.\d+)?": "could be one number or several. Remove the spaces, or add commas",
    r"\([\d.]+\)|[\d.]+-": "may be a negative number. Put the minus sign in front",
}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def refuse_spreadsheet_damage(problems: Sequence[Problem]) -> None:
    """Refuses a row of totals, and ambiguous golds among plain numbers. Among formulas, 2,5 is a list."""
    if not _FROM_SPREADSHEET.search(problems[0].origin):
        return
    last = problems[-1]
    if isinstance(last.prompt, str) and re.fullmatch(r"(grand )?totals?:?", last.prompt, re.IGNORECASE):
        raise InputError(f"{last.origin} is a row of totals, not a problem. Remove it.")
    golds = [(problem.origin, problem.answer) for problem in problems if problem.answer]
    odd = [(origin, gold) for origin, gold in golds if not _NUMBER.fullmatch(gold)]
    mostly_numbers = len(odd) <= len(golds) / 2
    if odd and all(_ambiguity(gold, mostly_numbers) for _, gold in odd):
        origin, gold = odd[0]
        raise InputError(f"{origin}: the answer {gold} {_ambiguity(gold, mostly_numbers)}.")


def _ambiguity(gold: str, mostly_numbers: bool) -> str | None:
    if mostly_numbers and _DATE.fullmatch(gold):
        return "is a date, as a spreadsheet makes of a fraction. Format the column as text, and type it again"
    return next((doubt for pattern, doubt in _AMBIGUITIES.items() if re.fullmatch(pattern, gold)), None)
