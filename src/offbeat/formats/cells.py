"""Turns a problem's columns into the `row` of a stored line, which is plain JSON of a bounded size."""

import datetime
import hashlib
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from offbeat.samples import Picture

ROW_CHARACTERS = 10_000
_SHORT = 100  # characters; a note in such a cell's place would save nothing


def stored_row(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Puts a note in the place of each cell that is not text or data, and of the longest until the row fits.

    A stored row is stored again as it is, so a batch logs the same lines whether or not it waited on disk.
    """
    row = {str(name): _plain(cell) for name, cell in columns.items()}
    texts = {name: json.dumps(cell, ensure_ascii=False) for name, cell in row.items()}
    size = sum(map(len, texts.values()))
    for name, text in sorted(texts.items(), key=lambda item: -len(item[1])):
        if size > ROW_CHARACTERS and len(text) > _SHORT:
            row[name] = _note(f"{len(text):,} characters", text)
            size -= len(text) - len(json.dumps(row[name]))
    return row


def is_left_out(cell: Any) -> bool:
    return isinstance(cell, str) and bool(re.fullmatch(r"\[left out: .+, sha256 [0-9a-f]{12}\]", cell))


def _note(what: str, text: str) -> str:
    """Describes a cell. The hash lets `offbeat grade` find it again in the run's data."""
    return f"[left out: {what}, sha256 {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]}]"


def _plain(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell
    opaque = []

    def convert(value: Any) -> Any:
        if isinstance(value, Picture) and value.name:
            return value.name
        if isinstance(value, datetime.date | datetime.time | Decimal | PurePath | UUID):
            return str(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        opaque.append(type(value).__name__)  # an object's own text may hold an address, or a secret
        return value.hex() if isinstance(value, bytes) else value.digest if isinstance(value, Picture) else ""

    text = json.dumps(cell, default=convert, skipkeys=True)
    return _note(opaque[0], text) if opaque else json.loads(text, parse_constant=lambda _: None)
