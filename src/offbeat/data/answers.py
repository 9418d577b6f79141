"""This module extracts the gold answer from a cell of a data set."""

import datetime
import json
import re
from decimal import Decimal
from typing import Any

from offbeat.boxed import box_content
from offbeat.chat.calls import has_call_marker
from offbeat.chat.literals import typed
from offbeat.data.rows import is_blank

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
# Such as "9 (apples)".
_WITH_UNIT = re.compile(r"(-?\d[\d,./:]*) +\( ?(?:[^\W\d]|[°$%])(?:[^\W\d]|[ ./'°²³-]|\^?\d(?=\)))*\)")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,\u00a0\u202f'])\d{3}(\1\d{3})*(\.\d+)?")  # 1,000
_EXPONENT = re.compile(r"-?\d(\.\d+)?E[-+]\d\d")  # 2.70E+01, as spreadsheets write it
_TYPOGRAPHY = str.maketrans("−０１２３４５６７８９", "-0123456789")
_WHOLE = re.compile(r"(-?\d+)\.0+")  # 27.0
# A whole number, alone or at the end of a solution that holds no markup of a tool call.
_PLAIN_WHOLE = re.compile(r"(?:(?:[^#<\[{]++|<<(?=[\d(.]))*+#### )?([0-9]+)")
_SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}


def answer_text(value: Any) -> str | None:
    """Returns a cell as text: 27.0 is "27", ["2", "3"] is "2, 3", calls are JSON, and "007" stays "007"."""
    if is_blank(value):
        return None
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | Decimal):
        digits = format(Decimal(str(value)), "f")  # never 1e-07, which as math is a multiple of e
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().removesuffix("T00:00:00")
    if _is_flat_list(value):
        return ", ".join(filter(None, map(answer_text, value))) or None
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def cell_text(cell: Any) -> str:
    """Returns a cell as a prompt shows it: text keeps its spaces, 27.0 is "27", and None is empty."""
    return cell if isinstance(cell, str) else answer_text(cell) or ""


def gold_answer(value: Any) -> str | None:
    """Returns the bare final answer in a cell: "... #### 1,080" is "1080". Tool calls are left as they are."""
    if isinstance(value, str) and (whole := _PLAIN_WHOLE.fullmatch(value)):  # as most are, so it is quick
        return whole[1]
    if _is_flat_list(value):
        return answer_text([gold_answer(item) for item in value])
    if isinstance(value, dict) and (accepted := accepted_answers(value)):
        return accepted[0]
    text = answer_text(value)
    if text is None or text in _SPREADSHEET_ERRORS:
        return None
    if not isinstance(value, str) or (text.isascii() and text.isalnum()) or _holds_calls(text):
        return text
    return _bare(_final_answer(text).strip()) or None


def accepted_answers(cell: Any) -> tuple[str, ...]:
    """Lists the answers in a list, in SQuAD's `{"text": [...]}` or in TriviaQA's `{"value", "aliases"}`."""
    if isinstance(cell, str):
        if not cell.startswith(('["', "['")):
            return ()
        cell = typed(cell)  # as a CSV must hold a list
    if isinstance(cell, dict) and cell.keys() >= {"value", "aliases"} and _is_flat_list(cell["aliases"]):
        cell = [cell["value"], *cell["aliases"]]
    elif isinstance(cell, dict) and cell.keys() - {"answer_start"} == {"text"}:
        cell = cell["text"]
    return tuple(filter(None, map(answer_text, cell))) if _is_flat_list(cell) else ()


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and not any(
        isinstance(item, dict | list | tuple) for item in value
    )


def _holds_calls(text: str) -> bool:
    return has_call_marker(text) or "<response>" in text or text.startswith(('{"', '[{"'))


def _final_answer(solution: str) -> str:
    _, marker, last = solution.rpartition("####")
    if marker and "\n" not in last.strip():  # more lines would make it a Markdown heading
        solution = last
    starts = [box.end() for box in _BOX.finditer(solution)]
    if not starts:
        return solution
    if not solution.startswith("{", starts[-1]):  # \boxed 5$
        return re.split(r"[$\s]", solution[starts[-1] :], maxsplit=1)[0].rstrip(".")
    return solution if (content := box_content(solution, starts[-1])) is None else content


def _bare(answer: str) -> str:
    if not any(char.isalpha() for char in answer):
        answer = answer.translate(_TYPOGRAPHY)
    if _EXPONENT.fullmatch(answer):
        return answer_text(Decimal(answer)) or answer
    if answer.startswith("$") and answer.endswith("$") and "$" not in (inner := answer.strip("$").strip()):
        answer = inner or answer
    if with_unit := _WITH_UNIT.fullmatch(answer):
        answer = with_unit[1]
    if grouped := _GROUPED.fullmatch(answer):
        answer = answer.replace(grouped[1], "")
    return whole[1] if (whole := _WHOLE.fullmatch(answer)) else answer
