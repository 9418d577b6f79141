"""This module lays out a problem, an answer or an episode for a reader, within a bounded size."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from offbeat.report.excerpts import CHARACTERS, shortened

PIECES = 40  # an episode shows its first and last ones, half each
TOKENS = 200  # that are coloured in one rollout
EPISODE_CHARACTERS = 2 * CHARACTERS


@dataclass(frozen=True)
class Piece:
    """A piece is some text of an episode. A gap stands for the pieces that were left out."""

    text: str
    label: str = ""
    by_model: bool = False
    gap: bool = False


def turns(messages: Any, sampled: bool = True, label: str = "", rewards: Any = None) -> list[Piece]:
    """Returns a piece for each message, thought and call, or one with `label` for a plain text.

    In a prompt, the model wrote none of them. `rewards` has one for each of its turns.
    """
    return _bounded(_pieces(messages, sampled, label, rewards or ()))


def texts(messages: Any) -> list[str]:
    """Returns the whole text of each piece."""
    return [piece.text for piece in _pieces(messages, False, "")]


def split_prompt(prompt: Any) -> tuple[str, Any]:
    """Parts a prompt's system message, which is mostly the same for every problem, from the rest."""
    match prompt:
        case [{"role": "system", "content": system}, *rest] if rest:
            return _text(system), rest
    return "", prompt


def cells(line: dict[str, Any]) -> list[Piece]:
    """Returns a piece for each column of a line's row, except those that only repeat its prompt or its gold."""
    asked = "\n".join(texts(line.get("prompt")))

    def is_shown(cell: Any) -> bool:
        if isinstance(cell, str):
            return cell.strip() == line.get("answer") or (" " in cell and len(cell) > 12 and cell in asked)
        return cell is None or cell == line.get("prompt")

    return _named({name: cell for name, cell in (line.get("row") or {}).items() if not is_shown(cell)})


def explanations(line: dict[str, Any]) -> list[Piece]:
    """Returns a piece for each of several rewards, and for all that the rewards logged about an answer."""
    parts = {f"reward/{name}": value for name, value in (line.get("rewards") or {}).items()}
    return _named(parts | (line.get("extra") or {}))


def _named(values: dict[str, Any]) -> list[Piece]:
    return _bounded([Piece(text, name[:60]) for name, value in values.items() if (text := _text(value))])


def _pieces(messages: Any, sampled: bool, label: str, rewards: Sequence[Any] = ()) -> list[Piece]:
    if not isinstance(messages, list):
        return [Piece(_text(messages), label)]
    pieces, turn = [], 0
    count = sum(isinstance(one, dict) and one.get("role") == "assistant" for one in messages)
    for message in messages:
        fields = message if isinstance(message, dict) else {"content": message}
        by_model = sampled and fields.get("role") == "assistant"
        turn += by_model
        speaker = f"turn {turn}" if by_model else _text(fields.get("role"))
        for kind, text in _parts(fields):
            pieces.append(Piece(text, " · ".join(filter(None, (speaker, kind)))[:60], by_model))
        if by_model and len(rewards) == count and isinstance(reward := rewards[turn - 1], int | float):
            pieces[-1] = replace(pieces[-1], label=f"{pieces[-1].label} · reward {reward:g}")
    return pieces


def spans(pairs: Sequence[Sequence[Any]]) -> list[Piece]:
    """Returns the text of an episode's tokens, split by who wrote them."""
    return _bounded([Piece(_text(text), by_model=bool(by_model)) for text, by_model in pairs])


def surprises(line: dict[str, Any]) -> list[tuple[str, float | None]]:
    """Returns the text of each of a rollout's tokens with the teacher's −log-prob, or None if it is not the model's.

    The tokens of one character are joined, and a long row loses its middle.
    """
    values, found, carried = line.get("teacher_logprobs") or [], [], 0.0
    mask = line.get("loss_mask") or [1] * len(values)
    for text, logprob, own in zip(line.get("token_texts") or [], values, mask, strict=False):
        carried -= logprob
        if text:
            found.append((text, carried if own else None))
            carried = 0.0
    if len(found) <= TOKENS:
        return found
    gap = f"\n[… {len(found) - TOKENS:,} tokens left out …]\n"
    return [*found[: TOKENS // 2], (gap, None), *found[-TOKENS // 2 :]]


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
