"""This module reads `data.rollouts`, the completions that offbeat or another program sampled earlier."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat.config.fields import finite_number, shown
from offbeat.data.answers import answer_text
from offbeat.data.messages import as_prompt, is_empty
from offbeat.data.problems import tool_schemas
from offbeat.data.rows import Row, column_name, is_blank
from offbeat.data.sources import read_rows
from offbeat.errors import InputError
from offbeat.records import Problem

FORMAT_VERSION = 1

_REQUIRED = ("prompt", "completion", "reward")
_ALIASES = {"response": "completion", "score": "reward"}
_PER_COMPLETION = {"completion", "reward", "prompt_ids", "token_ids", "logprobs", "truncated"}
_ROUNDING = 1e-4  # how far above 0 another sampler's log-prob of a certain token may land


@dataclass(frozen=True, slots=True)
class RecordedCompletion:
    text: str
    reward: float | None
    token_ids: list[int] | None
    logprobs: list[float] | None
    truncated: bool | None
    origin: str


@dataclass(frozen=True, slots=True)
class RecordedGroup:
    problem: Problem
    prompt_ids: list[int] | None
    completions: list[RecordedCompletion]


def read_rollouts(path: str) -> list[RecordedGroup]:
    """Reads the groups of a file, of a run or of its rollouts folder, in the order that they first appear."""
    in_run = Path(path).expanduser() / "rollouts"
    groups: dict[str, RecordedGroup] = {}
    for origin, raw in read_rows(str(in_run) if in_run.is_dir() else path):
        row = _with_standard_names(raw, origin)
        problem, prompt_ids = _problem(row, origin), _ids(row, "prompt_ids", origin)
        ours = not is_blank(row.get("format_version"))
        key = repr((row.get("step"), row.get("group")) if ours else (problem.prompt, problem.tools))
        group = groups.setdefault(key, RecordedGroup(problem, prompt_ids, []))
        if (group.problem.prompt, group.prompt_ids) != (problem.prompt, prompt_ids):
            raise InputError(
                f"{origin} is in the group of {group.problem.origin}, but its prompt or prompt_ids differ. "
                "If files were joined, give each its own step numbers."
            )
        group.completions.append(_completion(row, origin))
    if not groups:
        raise InputError(f"{path} holds no rollouts. `offbeat sample` writes a file of them.")
    return list(groups.values())


def _with_standard_names(raw: Row, origin: str) -> Row:
    """Renames a row's columns to our own names, and checks that none that is required is missing."""
    row = {column_name(key): cell for key, cell in raw.items()}
    row = {name: row[alias] for alias, name in _ALIASES.items() if alias in row} | row
    version = answer_text(row.get("format_version"))
    if version not in (None, str(FORMAT_VERSION)):
        raise InputError(
            f"{origin} has format_version {version}, but only {FORMAT_VERSION} is read here. Upgrade offbeat."
        )
    needed = (*_REQUIRED, "step", "group") if version else _REQUIRED
    if missing := [name for name in needed if name not in row]:
        raise InputError(
            f"{origin} has no {' or '.join(missing)}: its columns are {', '.join(raw)}. "
            f"Each row of a rollout file needs {', '.join(needed)}."
        )
    return row


def _problem(row: Row, origin: str) -> Problem:
    prompt = as_prompt(row["prompt"], origin)
    if is_empty(prompt):
        raise InputError(f"{origin} has an empty prompt. Fill it in, or remove the row.")
    columns = {name: cell for name, cell in row.items() if name not in _PER_COMPLETION}
    return Problem(
        prompt, answer_text(row.get("answer")), columns, origin, tool_schemas(row.get("tools"), origin)
    )


def _completion(row: Row, origin: str) -> RecordedCompletion:
    cell = row["completion"]
    reply = cell if isinstance(cell, str) else as_prompt(cell, origin)
    if cell is None or (isinstance(reply, list) and not _is_one_reply(reply)):
        raise _cell_error(row, "completion", origin, "text, or one assistant message of text")
    token_ids, logprobs = _ids(row, "token_ids", origin), _logprobs(row, origin)
    if logprobs is not None and len(logprobs) != len(token_ids or ()):
        raise InputError(
            f"{origin} has {len(logprobs)} logprobs for {len(token_ids or ())} token_ids. "
            "Give one for each token, or leave logprobs out."
        )
    text = reply if isinstance(reply, str) else reply[0]["content"]
    return RecordedCompletion(
        text, _reward(row, origin), token_ids, logprobs, _truncated(row, origin), origin
    )


def _is_one_reply(messages: list[dict[str, Any]]) -> bool:
    return len(messages) == 1 and messages[0]["role"] == "assistant" and not messages[0].get("tool_calls")


def _reward(row: Row, origin: str) -> float | None:
    cell = row["reward"]
    if cell is None or cell == "":
        return None
    reward = finite_number({"true": 1, "false": 0}.get(cell.lower(), cell) if isinstance(cell, str) else cell)
    if reward is None:
        raise _cell_error(row, "reward", origin, "a finite number such as 0.5, or null for no reward")
    return reward


def _ids(row: Row, name: str, origin: str) -> list[int] | None:
    if is_blank(ids := row.get(name)):
        return None
    if not (isinstance(ids, list) and ids and all(type(token) is int and token >= 0 for token in ids)):
        raise _cell_error(row, name, origin, "a list of one token id or more, or null")
    return ids


def _logprobs(row: Row, origin: str) -> list[float] | None:
    if is_blank(values := row.get("logprobs")):
        return None
    if not (
        isinstance(values, list) and all(type(x) in (int, float) and -1e300 < x <= _ROUNDING for x in values)
    ):
        raise _cell_error(row, "logprobs", origin, "a list of finite numbers, none above 0, or null")
    return [float(value) for value in values]


def _truncated(row: Row, origin: str) -> bool | None:
    text = answer_text(row.get("truncated"))
    if text is not None and text.lower() not in ("true", "false", "1", "0"):
        raise _cell_error(row, "truncated", origin, "true, false or null")
    return None if text is None else text.lower() in ("true", "1")


def _cell_error(row: Row, name: str, origin: str, expected: str) -> InputError:
    return InputError(f"{origin}: {name} is {shown(row[name])}, but must be {expected}.")
