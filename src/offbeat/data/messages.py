"""This module reads a prompt from a cell, as text or as chat messages."""

import contextlib
import functools
import itertools
import json
from typing import Any

from offbeat.chat.dialects import standard_messages
from offbeat.config.fields import shown
from offbeat.data.answers import cell_text
from offbeat.data.picture_cells import is_picture_part
from offbeat.data.rows import is_blank
from offbeat.errors import InputError
from offbeat.formats import upgrades
from offbeat.records import IMAGE_MARK, Message


def decoded(cell: Any) -> Any:
    """Decodes a cell that holds messages or tools as JSON text, as a CSV must, and leaves others as they are."""
    if isinstance(cell, str) and cell.startswith("[") and cell[1:].lstrip("[ \n").startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def as_prompt(cell: Any, origin: str) -> str | list[Message]:
    as_released = upgrades.reading_as_released.get()
    if (
        isinstance(cell, str)
        and '"content"' not in cell
        and (as_released or '"value"' not in cell or '"from"' not in cell)
    ):
        return cell
    value = decoded(cell)
    if not isinstance(value, list | dict):
        return cell_text(value)
    if isinstance(value, list) and value and all(isinstance(turn, list) for turn in value):  # BFCL's turns
        if len(value) > 1:
            raise InputError(f"{origin} has {len(value)} turns to answer, but a problem has one. Remove it.")
        value = value[0]
    items = value if isinstance(value, list) else [value]
    text_of = functools.partial(_text, origin=origin)
    messages = standard_messages(items, text_of, origin)
    return [upgrades.message(item, text_of) for item in items] if as_released else messages


def _text(content: Any, origin: str) -> str:
    if not isinstance(content, list | dict):
        return cell_text(content)
    if all(
        is_picture_part(part) or (isinstance(part, dict) and isinstance(part.get("text"), str))
        for part in content
    ):
        return "".join(
            IMAGE_MARK * len(list(run)) if are_pictures else "\n".join(part["text"] for part in run)
            for are_pictures, run in itertools.groupby(content, is_picture_part)
        )
    raise InputError(
        f"{origin} has a message that is not text: {shown(content)}. Keep only its text and pictures."
    )


def is_empty(prompt: str | list[Message]) -> bool:
    return is_blank(prompt) if isinstance(prompt, str) else all(is_blank(turn["content"]) for turn in prompt)


def prompt_identity(prompt: str | list[Message]) -> str:
    """Returns a key that is equal for repeats of a prompt, whatever their spacing, as text or as messages."""
    text = prompt if isinstance(prompt, str) else " ".join(turn["content"] for turn in prompt)
    return " ".join(text.split())
