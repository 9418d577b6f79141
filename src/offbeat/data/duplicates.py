"""This module tells when two rows are the same problem, whatever a run's settings make of them."""

import contextlib
import datetime
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from offbeat.chat.messages import as_messages
from offbeat.data.answers import cell_text
from offbeat.data.columns import Columns
from offbeat.data.detection import ANSWER_NAMES, ID_NAMES, plain_prompt
from offbeat.data.messages import prompt_identity
from offbeat.data.picture_cells import is_picture_column
from offbeat.data.rows import column_name, is_blank
from offbeat.errors import InputError
from offbeat.records import IMAGE_MARK, Picture, Problem

# A warm start's file may add such columns to the rows that the run after it reads.
_FOR_SFT = re.compile(
    "completion|response|reply|rationale|reasoning|explanation|system|^messages|^conversation"
)
_WHOLE = re.compile(r"(?<=\d)\.0+$")


def problem_identity(problem: Problem, for_program: bool) -> str:
    """Returns a key that is equal for problems that a run cannot tell apart. A program reads the whole row."""
    if for_program:
        return json.dumps(problem.columns, sort_keys=True, default=stable_text)
    return _with_pictures(prompt_identity(problem.prompt), problem)


def questions(problems: Sequence[Problem]) -> list[str]:
    """Reads what the user asks in each row, with no template or system message. It is "" where no column says."""
    with contextlib.suppress(InputError):
        read = plain_prompt(Columns([(one.origin, dict(one.columns)) for one in problems], ""))
        asked = (as_messages(read(dict(one.columns), one.origin)) for one in problems)
        texts = [prompt_identity([turn for turn in turns if turn["role"] == "user"]) for turns in asked]
        return [
            _with_pictures(text.replace(IMAGE_MARK, "").strip(), one)
            for text, one in zip(texts, problems, strict=True)
        ]
    return [""] * len(problems)


def inputs(problems: Sequence[Problem]) -> list[str]:
    """Reads each row's cells, apart from its id and its answers."""
    return [_cells(problem, but=ID_NAMES | ANSWER_NAMES) for problem in problems]


def cells(problems: Sequence[Problem]) -> list[str]:
    """Reads each row's cells, since a game's rows may differ only by an id or a secret answer."""
    return [_cells(problem, but=set()) for problem in problems]


def contents(problems: Sequence[Problem], among: int | None = None) -> list[str]:
    """Gives each problem a key that follows its row alone. The first `among` decide which cells count.

    A question that over a fifth of the rows share, such as "Guess the word.", is an instruction and not a problem.
    """
    for reading in (questions, inputs):
        first = (keys := reading(problems))[:among]
        most = _commonest(first)
        if all(first) and (most <= len(first) / 5 or most <= _commonest(cells(problems[:among]))):
            return keys
    return cells(problems)


def overlap(
    problems: Sequence[Problem],
    sets: Sequence[Sequence[Problem]],
    for_program: bool,
    among: int | None = None,
) -> list[bool]:
    """Says of each problem whether one of the sets has it too, even under another template or in other columns."""
    if not sets:
        return [False] * len(problems)
    identities = [problem_identity(problem, for_program) for problem in problems]
    # The loosest reading that still tells apart most of the first problems that the run can tell apart.
    for reading in (questions, inputs, cells):
        keys = reading(problems)
        if 2 * len({*keys[:among]} - {""}) > len({*identities[:among]}):
            break
    read = {key for one in sets for key in reading(one)} - {""}
    shown = {problem_identity(problem, for_program) for one in sets for problem in one}
    return [key in read or identity in shown for key, identity in zip(keys, identities, strict=True)]


def _commonest(keys: Iterable[str]) -> int:
    return max(Counter(keys).values())


def _cells(problem: Problem, but: set[str]) -> str:
    named = {column_name(name): cell for name, cell in problem.columns.items() if not is_picture_column(name)}
    kept = sorted(name for name in named.keys() - but if not _FOR_SFT.search(name))
    return _with_pictures(
        "\t".join(_text(named[name]) for name in kept if not is_blank(named[name])), problem
    )


def _text(cell: Any) -> str:
    """Writes a cell the same way whichever format held it: 27, 27.0 and "27.0" all give "27"."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, dict):
        cell = [[str(key), cell[key]] for key in sorted(cell, key=str) if cell[key] is not None]
    if isinstance(cell, list | tuple):
        return f"[{', '.join(map(_text, cell))}]"
    text = cell.digest if isinstance(cell, Picture) else _WHOLE.sub("", " ".join(cell_text(cell).split()))
    return text.lower() if text.lower() in ("true", "false") else text


def _with_pictures(text: str, problem: Problem) -> str:
    return " ".join([text, *(picture.digest for picture in problem.images)])


def stable_text(value: Any) -> str:
    """Returns a value's text for hashing, or its type where the text would hold an address."""
    if isinstance(value, Picture):
        return value.digest
    stable = bytes | Decimal | datetime.date | datetime.time | datetime.timedelta
    return str(value) if isinstance(value, stable) else type(value).__name__
