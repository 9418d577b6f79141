"""This module scores predicted tool calls against gold calls, in any order."""

from typing import Any

from offbeat.chat.calls import Call
from offbeat.rewards.tools.parsing import OneOf, Tools, gold_calls, implied_tools, predicted_calls


def tool_call_reward(response: str, gold: str, tools: Tools = None) -> float:
    """Divides the best pairing's total by the larger number of calls: one right call of two expected gives 0.5."""
    expected = gold_calls(gold, tools)
    predicted = predicted_calls(response, tools or implied_tools(expected))
    if not expected or not predicted:
        return float(not expected and not predicted)
    scores = [[_call_score(call, wanted) for call in predicted] for wanted in expected]
    return _best_pairing(scores) / max(len(expected), len(predicted))


def _best_pairing(scores: list[list[float]]) -> float:
    if len(scores) == 1 or len(scores[0]) == 1:
        return max(map(max, scores))
    from scipy.optimize import linear_sum_assignment  # slow to import, and only parallel calls need it

    rows, columns = linear_sum_assignment(scores, maximize=True)
    return sum(scores[row][column] for row, column in zip(rows, columns, strict=True))


def _call_score(call: Call, wanted: Call) -> float:
    """Scores one call against a gold call: the right name with one of two arguments right gives 0.75."""
    return 0.5 + 0.5 * _share_right(call.arguments, wanted.arguments) if call.name == wanted.name else 0.0


def _share_right(given: dict[str, Any], wanted: dict[str, Any], loose: bool = False) -> float:
    """Returns the right share of the arguments given or required, so an invented and a missing one both cost."""
    required = {key for key, value in wanted.items() if not _is_optional(value)}
    counted = required | set(given)
    right = sum(key in wanted and _matches(value, wanted[key], loose) for key, value in given.items())
    return right / len(counted) if counted else 1.0


def _is_optional(wanted: Any) -> bool:
    """Says whether a gold argument may be left out. A null may, since a table pads each call with the others' keys."""
    return wanted is None or (isinstance(wanted, OneOf) and wanted.optional)


def _matches(value: Any, wanted: Any, loose: bool) -> bool:
    """Compares an argument with its gold. `loose` ignores case and spaces, as BFCL lists no such variants."""
    if isinstance(wanted, OneOf):
        return any(_matches(value, alternative, loose=True) for alternative in wanted.alternatives)
    if isinstance(wanted, dict):
        return isinstance(value, dict) and _share_right(value, wanted, loose) == 1
    if isinstance(wanted, list):
        same_length = isinstance(value, list) and len(value) == len(wanted)
        return same_length and all(_matches(a, b, loose) for a, b in zip(value, wanted, strict=True))
    if loose and isinstance(value, str) and isinstance(wanted, str):
        return "".join(value.casefold().split()) == "".join(wanted.casefold().split())
    return bool(value == wanted) and isinstance(value, bool) == isinstance(wanted, bool)
