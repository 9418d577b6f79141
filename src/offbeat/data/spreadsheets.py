"""This module detects numbers that a spreadsheet has mangled, which would silently become wrong golds."""

import re
from collections.abc import Sequence

from offbeat.data.rows import SemicolonRow
from offbeat.errors import InputError
from offbeat.records import Problem

_FROM_SPREADSHEET = re.compile(r"\.(csv|tsv|txt|xlsx)\b", re.IGNORECASE)
_AMOUNT = re.compile(r"[$€£¥]?\s?([-+(]?\d(?:[\d.,/\s'-]*[\d)-]|\))?)\s?(?:[%‰°$€£¥]|[^\W\d_]{1,8}\.?)?")
_FORMULA = re.compile(r"[\\^=]|[(\[{].*,.*[)\]}]|\d, \d|\d,\d\d?,\d")
_AMBIGUITIES = {
    r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+([.\s']\d{3})*,\d+": (
        "could be one number or two. Write it as 2.5 for one, or 2, 5 for two"
    ),
    r"[-+]?\d{1,3}( \d{3})+(\.\d+)?": "could be one number or several. Remove the spaces, or add commas",
    r"[-+]?\d{1,3}(\.\d{3}){2,}": "has points between its thousands. Remove them",
    r"\([\d.,]+\)|[\d.,]+-": "may be a negative number. Put the minus sign in front",
}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3}|\.\d\d0)")
_DECIMAL_POINT = re.compile(r"[-+]?(0\.\d+|\d+\.(\d\d?|\d{4,})|\d+(,\d{3})+\.\d+|\d+(,\d{3}){2,})")


def refuse_totals(last: Problem) -> None:
    is_label = isinstance(last.prompt, str) and re.fullmatch(
        r"(grand )?totals?:?", last.prompt, re.IGNORECASE
    )
    if is_label and _FROM_SPREADSHEET.search(last.origin):
        raise InputError(f"{last.origin} is a row of totals, not a problem. Remove it.")


def with_decimal_point(number: str) -> str:
    """Rewrites a cell that holds one number: "−0,5" gives "-0.5". "1,000" could be either, and stays."""
    number = number.replace("−", "-")
    is_decimal = re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", number)
    return number.replace(",", ".") if is_decimal and not _THOUSANDS_OR_DECIMALS.fullmatch(number) else number


def refuse_spreadsheet_damage(problems: Sequence[Problem]) -> None:
    """Refuses a row of totals, and ambiguous golds among numbers. Among formulas, 2,5 is a list."""
    if not _FROM_SPREADSHEET.search(problems[0].origin):
        return
    refuse_totals(problems[-1])
    golds = [(problem, problem.answer) for problem in problems if problem.answer]
    amounts = [(problem, amount) for problem, gold in golds if (amount := _amount(problem, gold))]
    dates = sum(bool(_DATE.fullmatch(amount)) for _, amount in amounts)
    among_formulas = sum(bool(_FORMULA.search(gold)) for _, gold in golds) >= len(golds) / 10
    has_points = any(_DECIMAL_POINT.fullmatch(amount) for _, amount in amounts)
    for problem, amount in amounts:
        # Spreadsheets write semicolons where the comma is the decimal mark.
        semicolons = isinstance(problem.columns, SemicolonRow) and not has_points
        if amount.isdigit() or (not semicolons and (among_formulas or len(amounts) < len(golds) / 2)):
            continue
        if doubt := _ambiguity(amount, semicolons, dates <= len(golds) / 2):
            raise InputError(f"{problem.origin}: the answer {problem.answer_as_written or amount} {doubt}.")


def _amount(problem: Problem, gold: str) -> str | None:
    """Returns the number in a gold as it was typed: "2,500 €" gives "2,500"."""
    found = _AMOUNT.fullmatch((problem.answer_as_written or "").replace("−", "-")) or _AMOUNT.fullmatch(gold)
    return found[1] if found else None


def _ambiguity(amount: str, semicolons: bool, dates_are_few: bool) -> str | None:
    if dates_are_few and _DATE.fullmatch(amount):
        return "is a date, as a spreadsheet makes of a fraction. Format the column as text, and type it again"
    if semicolons and _THOUSANDS_OR_DECIMALS.fullmatch(amount):
        return "could have thousands or decimals, in a file with semicolons. Write it as 2500, or as 2.5"
    return next((doubt for pattern, doubt in _AMBIGUITIES.items() if re.fullmatch(pattern, amount)), None)
