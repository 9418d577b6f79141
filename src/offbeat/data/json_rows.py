"""This module reads JSON and JSON Lines. The content decides which, since either is often misnamed."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from offbeat.config.fields import shown
from offbeat.data.rows import (
    FENCE,
    MAX_NESTING,
    MAX_ROW_CHARS,
    Row,
    Rows,
    check_limits,
    open_text,
    read_lines,
    too_deep,
)
from offbeat.errors import InputError
from offbeat.samples import Picture

MAX_DOCUMENT_CHARS = 1_000_000_000  # unlike JSON Lines, a document is parsed whole
_GAP = re.compile(r"(?:\s|`{3,}\w*)*+")  # Markdown's fences too


def _object(pairs: list[tuple[str, Any]]) -> Row:
    # Interned, a million rows share one copy of each key.
    row = {sys.intern(key): value for key, value in pairs}
    if len(row) < len(pairs):
        # `row` keeps the keys in order, so the first repeat is where the two orders part.
        repeated = next(key for (key, _), kept in zip_longest(pairs, row) if key != kept)
        raise ValueError(f"the key {shown(repeated)} comes twice in one object")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)  # not strict: raw tabs in text are fine


def read_json(path: Path) -> Rows:
    return _read_lines(path) if _is_json_lines(path) else _read_document(path)


def _is_json_lines(path: Path) -> bool:
    with open_text(path) as file:
        head = re.sub(r"\A`{3,}\w*\s*", "", file.read(MAX_ROW_CHARS).strip())
    first, _, rest = head.partition("\n")
    if first.startswith("[") or first.strip() == "{":
        return False
    named_so = any(suffix.lower() in (".jsonl", ".ndjson") for suffix in path.suffixes)
    return named_so or (bool(rest) and first.rstrip().endswith("}"))


def _read_lines(path: Path) -> Rows:
    name = path.name
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip() or FENCE.fullmatch(line):
            continue
        origin = f"{name} line {number}"
        try:
            value = _DECODER.decode(line.strip())
        except (ValueError, RecursionError) as error:
            raise _invalid(origin, error) from None
        row = _as_row(value, origin)
        if line.count("{") + line.count("[") > MAX_NESTING:
            check_limits(row, origin)
        yield origin, row


def _read_document(path: Path) -> Rows:
    values = list(_decode_all(path))
    items = _unwrap(values[0], path.name) if len(values) == 1 else values
    for number, item in enumerate(items, 1):
        origin = f"{path.name} item {number}"
        check_limits(_as_row(item, origin), origin)
        yield origin, item


def _decode_all(path: Path) -> Iterator[Any]:
    """Yields each JSON value in the file, since `jq` writes several, indented, one after another."""
    with open_text(path) as file:
        text = file.read(MAX_DOCUMENT_CHARS + 1)
    if len(text) > MAX_DOCUMENT_CHARS:
        raise InputError(f"{path.name} is over {MAX_DOCUMENT_CHARS:,} characters. Save it as JSON Lines.")
    end = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            line = f" line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise _invalid(path.name + line, error) from None
        yield value


def _unwrap(document: Any, name: str) -> list[Any]:
    """Returns the rows of `[...]` or of `{"data": [...]}`, or else the document itself as one row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = [key for key, value in document.items() if _holds_rows(value)]
    if not lists or document.keys() & {"prompt", "question", "problem", "messages"}:
        return [document]
    if len(lists) > 1:
        raise InputError(f"{name} holds several lists of rows ({', '.join(lists)}). Save each as a file.")
    return document[lists[0]]


def _holds_rows(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not first.keys() & {"role", "from"}


def _as_row(value: Any, origin: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(
            f'{origin} holds {shown(value)}, but a row must be an object: {{"prompt": ..., "answer": ...}}.'
        )
    return value


def _invalid(where: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return too_deep(where)
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{where} cannot be read: {str(error).partition(';')[0]}. Fix or remove it.")
    hint = " Double each backslash: \\\\sqrt." if "escape" in error.msg else " Fix or remove it."
    return InputError(
        f"{where} is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.{hint}"
    )


def json_line(row: Any, origin: str, stored: Callable[[Picture], Any]) -> str:
    """Encodes a row from memory as JSON, with numpy's values and dates as plain ones, and pictures `stored`."""
    row = dict(row)
    check_limits(row, origin)
    try:
        return json.dumps(
            row, default=lambda value: (stored if isinstance(value, Picture) else _plain)(value)
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{origin} cannot be stored as JSON: {error}. Keep to text, numbers, lists and dicts."
        ) from None


def _plain(value: Any) -> Any:
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds {shown(value)}, of type {type(value).__name__}")
