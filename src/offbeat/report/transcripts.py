"""This module lays out an episode of several turns for the report, within a bounded size."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offbeat.report.excerpts import CHARACTERS, shortened

PIECES = 40  # an episode shows its first and last ones, half each
EPISODE_CHARACTERS = 2 * CHARACTERS


@dataclass(frozen=True)
class Piece:
    """A piece is some text of an episode. A gap stands for the pieces that were left out."""

    text: str
    label: str = ""
    by_model: bool = False
    gap: bool = False


def turns(messages: Any, sampled: bool = True) -> list[Piece]:
    """Returns a piece for each message, thought and call. In a prompt, the model wrote none of them."""
    if not isinstance(messages, list):
        return _bounded([Piece(_text(messages))])
    pieces, turn = [], 0
    for message in messages:
        fields = message if isinstance(message, dict) else {"content": message}
        by_model = sampled and fields.get("role") == "assistant"
        turn += by_model
        speaker = f"turn {turn}" if by_model else _text(fields.get("role"))
        for kind, text in _parts(fields):
            pieces.append(Piece(text, " · ".join(filter(None, (speaker, kind)))[:60], by_model))
    return _bounded(pieces)


def spans(pairs: Sequence[Sequence[Any]]) -> list[Piece]:
    """Returns the text of an episode's tokens, split by who wrote them."""
    return _bounded([Piece(_text(text), by_model=bool(by_model)) for text, by_model in pairs])


def _parts(message: dict[str, Any]) -> list[tuple[str, str]]:
    parts = [("thinking", _text(message.get("reasoning_content")))]
    parts.append((_text(message.get("name")), _text(message.get("content"))))
    calls = message.get("tool_calls") or []
    parts += [("call", _call_text(call)) for call in (calls if isinstance(calls, list) else [calls])]
    return [(kind, text) for kind, text in parts if text] or [parts[1]]  # an empty turn is still shown


def _call_text(call: Any) -> str:
    """Writes a call as `add({"a": 3})`."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return _text(call)
    return f"{_text(function.get('name'))}({_text(function.get('arguments'))})"


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _bounded(pieces: list[Piece]) -> list[Piece]:
    """Leaves out the middle pieces of a long episode, and then the middle of its longest texts."""
    if len(pieces) > PIECES:
        gap = Piece(f"[… {len(pieces) - PIECES:,} parts left out …]", gap=True)
        pieces = [*pieces[: PIECES // 2], gap, *pieces[-PIECES // 2 :]]
    limit = _fair_share([len(piece.text) for piece in pieces], EPISODE_CHARACTERS)
    return [Piece(shortened(one.text, limit), one.label, one.by_model, one.gap) for one in pieces]


def _fair_share(lengths: list[int], total: int) -> int:
    """Returns the highest limit under which the lengths fit the total: 2, 50 and 90 in 22 gives 10."""
    for index, length in enumerate(sorted(lengths)):
        if length > (share := total // (len(lengths) - index)):
            return share
        total -= length
    return max(lengths, default=0)
