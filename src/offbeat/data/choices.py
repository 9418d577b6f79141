"""This module reads multiple-choice sets: it letters each row's options, and finds the letter of its gold."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from offbeat.chat.literals import typed
from offbeat.config.fields import shown
from offbeat.data.answers import answer_text, cell_text
from offbeat.data.columns import Column, Columns
from offbeat.data.rows import Row, is_blank
from offbeat.errors import InputError

Options = dict[str, str]  # each option's own label, which is its letter if it has none, and its text
Reading = Callable[[str, Options], int | None]  # the place of the option that a gold names

_LISTS = ("choices", "options", "answer_choices", "endings", "question.choices")
_ONE_EACH = ("{}", "option_{}", "option{}", "choice_{}", "answer_{}")
_LABELLED = re.compile(r"\s*\(?([A-Za-z])(?:\)|[.:]\s|[．、])\s*(.*)", re.DOTALL)


@dataclass(frozen=True)
class Choices:
    """These are the columns of a set's options: one that holds them all, or one for each letter."""

    columns: list[Column]

    def options(self, row: Row, origin: str) -> Options:
        if len(self.columns) > 1:
            cells = zip(ascii_uppercase, (column(row) for column in self.columns), strict=False)
            return {letter: cell_text(cell) for letter, cell in cells if cell is not None}
        cell = self.columns[0](row)
        options = {} if cell is None else _options(typed(cell) if isinstance(cell, str) else cell)
        if options is None or len(options) == 1:
            name = ".".join(self.columns[0].paths[0])
            raise InputError(
                f"{origin}: {name} is {shown(cell)}, and the model would not see its options. Write 2 to 26 as "
                f'["x", "y"] or {{"A": "x", "B": "y"}}, or show the cell as it is with {{{name}}} in data.template.'
            )
        return options

    def lettered(self, row: Row, origin: str) -> str:
        texts = self.options(row, origin).values()
        return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False))

    def are_in(self, prompt: str, row: Row, origin: str) -> bool:
        """Says whether a prompt lists the options already, each after a label."""
        texts = self.options(row, origin).values()
        return all(re.search(rf"\b[A-Za-z\d][.):] *{re.escape(text)}", prompt) for text in texts)


def find_choices(columns: Columns) -> Choices | None:
    for name in _LISTS:
        if columns.is_filled(column := columns.find(name)):
            return Choices([column])
    for form in _ONE_EACH:
        found: list[Column] = []
        while len(found) < 26 and (column := columns.find(form.format(ascii_uppercase[len(found)]))):
            found.append(column)
        if len(found) > 1:
            return Choices(found)
    return None


def _options(cell: Any) -> Options | None:
    """Reads MMLU's list, ARC's `{"label": [...], "text": [...]}`, a list of such pairs, or a mapping."""
    if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell):
        cell = {
            "label": [item.get("label", item.get("key")) for item in cell],
            "text": [item.get("text", item.get("value")) for item in cell],
        }
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        labels, texts = cell.get("label"), cell["text"]
    elif isinstance(cell, dict):  # Parquet gives every row the keys of all the others, as nulls
        labels = [label for label, text in cell.items() if not is_blank(text)]
        texts = [cell[label] for label in labels]
    elif isinstance(cell, list):
        labels, texts = None, cell
    else:
        return None
    if len(texts) > 26 or any(isinstance(text, dict | list) for text in texts):
        return None
    letters, texts = list(ascii_uppercase[: len(texts)]), [cell_text(text).strip() for text in texts]
    parts = [found for text in texts if (found := _LABELLED.fullmatch(text))]
    if [part[1].upper() for part in parts] == letters:  # AQuA writes "A)21"
        texts = [part[2] for part in parts]
    own = [cell_text(label).strip().upper() for label in labels] if isinstance(labels, list) else []
    return dict(zip(own if len(set(own)) == len(own) == len(texts) else letters, texts, strict=True))


def _by_label(gold: str, options: Options) -> int | None:
    labelled = _LABELLED.fullmatch(gold)
    label = (labelled[1] if labelled and labelled[2] in ("", *options.values()) else gold).upper()
    for labels in (list(options), list(ascii_uppercase[: len(options)])):
        if label in labels:
            return labels.index(label)
    return None


def _by_text(gold: str, options: Options) -> int | None:
    for change in (str, str.casefold):
        if change(gold) in (texts := list(map(change, options.values()))):
            return texts.index(change(gold))
    return None


def _counting_from(first: int) -> Reading:
    return lambda gold, options: {str(first + place): place for place in range(len(options))}.get(gold)


_READINGS = {"label": _by_label, "index": _counting_from(0), "text": _by_text, "number": _counting_from(1)}


def _golds(cell: Any, options: Options) -> list[str]:
    """Lists the options that a cell names. Test sets whose answers are withheld hold -1."""
    golds = [text for item in (cell if isinstance(cell, list) else [cell]) if (text := answer_text(item))]
    if len(golds) == 1 and _by_text(golds[0], options) is None:
        if re.fullmatch(r"[A-Z](?:, *[A-Z])+", golds[0]):
            return re.findall("[A-Z]", golds[0])
        return [] if golds == ["-1"] else [golds[0].removesuffix(".0")]
    return golds


def gold_reading(columns: Columns, choices: Choices, answer: Column) -> str | None:
    """Names the one way in which all of a set's golds point at options, or returns None if there are no golds."""
    fitting, found, are_numbers, differ = list(_READINGS), False, True, False
    for origin, row in columns.rows:
        options, cell = choices.options(row, origin), answer(row)
        for gold in _golds(cell, options) if options else ():
            places = {name: _READINGS[name](gold, options) for name in fitting}
            fitting = [name for name in fitting if places[name] is not None]
            if not fitting:
                raise InputError(
                    f"{origin}: the answer {shown(gold)} names none of its {len(options)} options in the way that "
                    "the set's others do. Use the letter, the index from 0 or the text in every row."
                )
            found, are_numbers = True, are_numbers and not isinstance(cell, str)
            differ |= places.get("index") != places.get("text")
    if not found:
        return None
    if fitting[:2] == ["index", "text"] and differ and not are_numbers:
        if not isinstance(choices.columns[0](columns.rows[0][1]), str):
            return "text"  # the format has numbers, and an index would be one
        raise InputError(f"The answers of {columns.source} could be options or their indices. Use letters.")
    return fitting[0]


def gold_letters(cell: Any, options: Options, reading: str) -> str | None:
    """Returns the gold as letters: with the options x and y, the index 1 gives "B"."""
    places = [_READINGS[reading](gold, options) for gold in _golds(cell, options)]
    return ", ".join(ascii_uppercase[place] for place in places if place is not None) or None
