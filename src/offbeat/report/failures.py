"""This module counts why answers were wrong, and scores them by each column that has few values."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from offbeat.formats.cells import is_left_out

Line = dict[str, Any]  # a rollout or an evaluation's answer, as it is stored

MOST_REASONS, MOST_COLUMNS, MOST_VALUES = 12, 8, 12
COUNTED_KEYS = ("correct", "reward", "error", "extra", "stop_reason", "truncated", "source", "row")
_LONGEST_REASON, _LONGEST_VALUE = 600, 60
_LIMITS = ("max_turns", "max_tokens", "turn_tokens")
# These are the parts of a reason that tell one problem from another: names, values, and numbers other than 0.
_PARTICULARS = re.compile(
    r"""(?<=, in: ).*|(?<=no such column: )\S+|(?<=no such table: )\S+|(?<=^it returned ).*?(?=, in: )"""
    r"""|(?<!\w)(?:"[^"]*"|'[^']*'|[(\[{].*[)\]}]|-?(?!0\b(?!\.\d))\d+(?:[.,]\d+)*)"""
)


@dataclass(frozen=True)
class Tally:
    count: int
    right: int
    reward: float | None  # the mean


@dataclass(frozen=True)
class Breakdown:
    """A breakdown has one entry for each of its steps in every list."""

    steps: list[Any]
    totals: list[Tally]
    reasons: dict[str, list[int]]  # the commonest first; an answer may have several
    columns: dict[str, dict[str, list[Tally]]]  # by column and value

    @property
    def is_graded(self) -> bool:
        """This is true if the rewards say more than right or wrong."""
        return any(one.reward is not None and one.reward != one.right / one.count for one in self.totals)


def stop_reason(line: Line) -> str:
    return str(line.get("stop_reason") or ("max_tokens" if line.get("truncated") else "answered"))


def is_scored(line: Line) -> bool:
    return line.get("reward") is not None or bool(line.get("error"))


def kind_of(reason: str) -> str:
    """Drops a reason's particulars: "it gives 0 rows, and not 3" becomes "it gives 0 rows, and not …"."""
    return _PARTICULARS.sub("…", reason.strip().partition("\n")[0][:_LONGEST_REASON])[:120]


def reasons(line: Line) -> list[str]:
    """Lists what is known of why an answer is wrong: a limit, an error, and the short texts that rewards logged."""
    if line.get("correct"):
        return []
    found = [f"it reached rollout.{stop_reason(line)}"] * (stop_reason(line) in _LIMITS)
    found += [kind_of(str(line["error"]))] if line.get("error") else []
    for key, text in (line.get("extra") or {}).items():
        is_short = isinstance(text, str) and len(text) <= _LONGEST_REASON and not key.endswith("judge_reply")
        if is_short and any(map(str.isalpha, kind := kind_of(text))):
            found.append(kind if key.endswith("reason") else f"{key[:_LONGEST_VALUE]}: {kind}")
    return list(dict.fromkeys(found)) or ["no reason was logged" if is_scored(line) else "no reward applied"]


def breakdown(by_step: Mapping[Any, Sequence[Line]]) -> Breakdown | None:
    """Returns None if no reward has scored any of the lines, as under `sft`."""
    steps, lines = list(by_step.values()), [line for own in by_step.values() for line in own]
    if not any(map(is_scored, lines)):
        return None
    counts = [Counter(reason for line in own for reason in reasons(line)) for own in steps]
    ranked = [reason for reason, _ in sum(counts, Counter[str]()).most_common()]
    table = {reason: [own[reason] for own in counts] for reason in ranked[:MOST_REASONS]}
    if rare := ranked[MOST_REASONS:]:
        table[f"{len(rare):,} other reasons"] = [sum(own[reason] for reason in rare) for own in counts]
    columns = {
        name: {
            value: [_tally([line for line in own if _value(line, name) == value]) for own in steps]
            for value in values
        }
        for name, values in _few_valued(lines).items()
    }
    return Breakdown(list(by_step), list(map(_tally, steps)), table, columns)


def _tally(lines: Sequence[Line]) -> Tally:
    rewards = [line["reward"] for line in lines if line.get("reward") is not None]
    right = sum(bool(line.get("correct")) for line in lines)
    return Tally(len(lines), right, fmean(rewards) if rewards else None)


def _cells(line: Line) -> dict[str, Any]:
    return (line.get("row") or {}) | ({"source": line["source"]} if line.get("source") else {})


def _value(line: Line, name: str) -> str:
    return "none" if (cell := _cells(line).get(name)) in (None, "") else str(cell)


def _few_valued(lines: Sequence[Line]) -> dict[str, list[str]]:
    """Finds the columns that put the problems into a few classes, and not each into one of its own."""
    rows = list({repr(_cells(line)): line for line in lines}.values())
    cells = defaultdict(list)
    for name, cell in (item for line in rows for item in _cells(line).items()):
        cells[name].append(cell)
    found = {}
    for name, own in cells.items():
        values = {_value(line, name) for line in rows}
        is_label = not any(isinstance(cell, list | dict) or is_left_out(cell) for cell in own)
        is_few = 2 <= len(values) <= MOST_VALUES and len(values) < len(rows)
        if is_label and is_few and max(map(len, values)) <= _LONGEST_VALUE:
            found[name] = sorted(values, key=lambda value: re.sub(r"\d+", lambda n: n[0].zfill(20), value))
    return dict(sorted(found.items(), key=lambda item: len(item[1]))[:MOST_COLUMNS])
