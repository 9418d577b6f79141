"""This module reads `data.rollouts`, the completions that offbeat or another program sampled earlier."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from offbeat.config.fields import finite_number, shown
from offbeat.data.answers import answer_text
from offbeat.data.messages import as_prompt, is_empty
from offbeat.data.picture_cells import pictures_of
from offbeat.data.problems import tool_schemas
from offbeat.data.rows import Row, column_name, is_blank
from offbeat.data.sources import read_rows
from offbeat.errors import InputError
from offbeat.formats import lines
from offbeat.records import LARGEST_REWARD, Message, Problem
from offbeat.samples import TopLogprobs

_REQUIRED = ("prompt", "completion", "reward")
_ALIASES = {"response": "completion", "score": "reward"}
# These columns of a file are not its problem's own.
_NOT_THE_PROBLEMS = {*lines.Rollout.__annotations__, "format_version", "step", "version", "group"}
_NOT_THE_PROBLEMS -= {"prompt", "answer", "source", "tools"}
_ROUNDING = 1e-4  # how far above 0 another sampler's log-prob of a certain token may land
_Id = Annotated[int, msgspec.Meta(ge=0)]
_Logprob = Annotated[float, msgspec.Meta(le=_ROUNDING)]


@dataclass(frozen=True, slots=True)
class RecordedGroup:
    problem: Problem
    prompt_ids: list[int] | None
    # Each is a checked `lines.Rollout` with its `origin`, but None stands for what the file lacks, such as ids.
    completions: list[dict[str, Any]]


def read_rollouts(path: str) -> list[RecordedGroup]:
    """Reads the groups of a file, of a run or of its rollouts folder, in the order that they first appear."""
    in_run = Path(path).expanduser() / "rollouts"
    groups: dict[str, RecordedGroup] = {}
    for origin, raw in read_rows(str(in_run) if in_run.is_dir() else path, find_pictures=True):
        row = _with_standard_names(raw, origin)
        problem = _problem(row, origin)
        prompt_ids = (
            None if row.get("prompt_ids") == [] and _is_episode(row) else _ids(row, "prompt_ids", origin)
        )
        ours = not is_blank(row.get("format_version"))
        asked = problem.prompt, problem.tools, [picture.digest for picture in problem.images]
        key = repr((row.get("step"), row.get("group")) if ours else asked)
        group = groups.setdefault(key, RecordedGroup(problem, prompt_ids, []))
        completion = _completion(row, origin, problem)
        # Each episode of a group has a prompt of its own.
        same = "messages" in completion or (group.problem.prompt, group.prompt_ids) == (
            problem.prompt,
            prompt_ids,
        )
        if not same or group.problem.images != problem.images:
            raise InputError(
                f"{origin} is in the group of {group.problem.origin}, but its prompt or prompt_ids differ. "
                "If files were joined, give each its own step numbers."
            )
        if pictures := completion.get("tool_images"):  # so that the model is made ready for pictures
            groups[key] = replace(
                group,
                problem=replace(group.problem, columns={**group.problem.columns, "tool_images": pictures}),
            )
        group.completions.append(completion)
    if not groups:
        raise InputError(f"{path} holds no rollouts. `offbeat sample` writes a file of them.")
    return list(groups.values())


def _with_standard_names(raw: Row, origin: str) -> Row:
    """Renames a row's columns to our own names, and checks that none that is required is missing."""
    row = {column_name(key): cell for key, cell in raw.items()}
    row = {name: row[alias] for alias, name in _ALIASES.items() if alias in row} | row
    version = answer_text(row.get("format_version"))
    if version not in (None, *map(str, range(1, lines.VERSION + 1))):
        raise InputError(
            f"{origin} has format_version {version}, but only 1 to {lines.VERSION} are read here. Upgrade offbeat."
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
    if is_empty(prompt) and not _is_episode(row):
        raise InputError(f"{origin} has an empty prompt. Fill it in, or remove the row.")
    stored = row.get("format_version") and isinstance(row.get("row"), dict) and row["row"]
    columns = stored or {name: cell for name, cell in row.items() if name not in _NOT_THE_PROBLEMS}
    tools, source = (
        tool_schemas(row.get("tools"), origin),
        row.get("format_version") and answer_text(row.get("source")),
    )
    images = pictures_of(row, prompt, [row["prompt"]], origin)
    return Problem(
        prompt, answer_text(row.get("answer")), columns, origin, tools, source=source or None, images=images
    )


def _is_episode(row: Row) -> bool:
    def has(*names: str) -> bool:
        return not any(is_blank(row.get(name)) for name in names)

    return has("token_ids", "loss_mask") or has("format_version", "stop_reason")


def _completion(row: Row, origin: str, problem: Problem) -> dict[str, Any]:
    cell = row["completion"]
    reply = cell if isinstance(cell, str) else as_prompt(cell, origin)
    if cell is None or (isinstance(reply, list) and not _is_one_reply(reply)):
        raise _cell_error(row, "completion", origin, "text, or one assistant message of text")
    text = reply if isinstance(reply, str) else reply[0]["content"]
    line = {"origin": origin, "prompt": problem.prompt, "completion": text, "reward": _reward(row, origin)}
    line |= {"correct": None, "truncated": _truncated(row, origin)}
    return line | (_episode(row, origin) if _is_episode(row) else _tokens(row, origin))


def _tokens(row: Row, origin: str) -> dict[str, Any]:
    token_ids, logprobs = _ids(row, "token_ids", origin), _logprobs(row, origin)
    if logprobs is not None and len(logprobs) != len(token_ids or ()):
        raise InputError(
            f"{origin} has {len(logprobs)} logprobs for {len(token_ids or ())} token_ids. "
            "Give one for each token, or leave logprobs out."
        )
    recorded = {"candidates": _candidates(row, origin), "likeliest": _top_logprobs(row, origin)}
    return {"token_ids": token_ids, "logprobs": logprobs} | recorded


def _candidates(row: Row, origin: str) -> list[list[int]] | None:
    if is_blank(row.get("format_version")) or is_blank(row.get("candidates")):
        return None
    with contextlib.suppress(ValueError):
        found = msgspec.convert(row["candidates"], list[list[_Id]])
        if all(token in own or not own for token, own in zip(row.get("token_ids") or (), found, strict=True)):
            return found
    raise _cell_error(
        row, "candidates", origin, "a list of ids for each of token_ids, which holds that token"
    )


def _top_logprobs(row: Row, origin: str) -> list[TopLogprobs] | None:
    if is_blank(row.get("format_version")) or is_blank(row.get("likeliest")):
        return None
    with contextlib.suppress(ValueError):
        found = msgspec.convert(row["likeliest"], list[list[tuple[_Id, _Logprob]]])
        if len(found) == len(row.get("token_ids") or ()) and all(len(dict(own)) == len(own) for own in found):
            return found
    raise _cell_error(row, "likeliest", origin, "a list of [id, log-prob] pairs for each of token_ids")


class _Episode(msgspec.Struct):
    """These are the columns that an episode adds, apart from its tokens."""

    messages: list[Message] = []
    stop_reason: str = "answered"
    turns: int = 1
    turn_rewards: list[float | None] = []
    tool_calls: int = 0
    tool_errors: int = 0
    spans: list[tuple[str, bool]] = []
    other_rows: list[Row] = []
    tool_images: list[Any] = []


def _episode(row: Row, origin: str) -> dict[str, Any]:
    try:
        given = {name: cell for name, cell in row.items() if not is_blank(cell)}
        found = msgspec.convert(given, _Episode, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin} is not an episode as offbeat writes one: {error}.") from None
    first, *others = (_masked_row(one, origin) for one in (row, *found.other_rows))
    return msgspec.structs.asdict(found) | first | {"other_rows": others}


def _masked_row(row: Row, origin: str) -> dict[str, Any]:
    if row.get("token_ids") == []:  # the episode broke before its first turn
        return {"prompt_ids": [], "token_ids": [], "logprobs": [], "loss_mask": []}
    tokens, prompt_ids = _tokens(row, origin), _ids(row, "prompt_ids", origin)
    if (token_ids := tokens["token_ids"]) is None or prompt_ids is None:
        raise InputError(
            f"{origin} is an episode, so it needs prompt_ids, token_ids and loss_mask. Add them."
        )
    mask = row.get("loss_mask")
    if not (isinstance(mask, list) and len(mask) == len(token_ids) and all(x in (0, 1) for x in mask)):
        raise _cell_error(
            {"loss_mask": mask}, "loss_mask", origin, f"a 0 or 1 for each of {len(token_ids)} token_ids"
        )
    return tokens | {"prompt_ids": prompt_ids, "loss_mask": mask, "grammars": _grammars(row, origin)}


def _grammars(row: Row, origin: str) -> list[tuple[int, int, str]]:
    with contextlib.suppress(ValueError):
        found = msgspec.convert(row.get("grammars") or [], list[tuple[_Id, _Id, str]])
        if all(start < end <= len(row["token_ids"]) for start, end, _ in found):
            return found
    raise _cell_error(row, "grammars", origin, "a list of [start, end, grammar] within token_ids")


def _is_one_reply(messages: list[dict[str, Any]]) -> bool:
    return len(messages) == 1 and messages[0]["role"] == "assistant" and not messages[0].get("tool_calls")


def _reward(row: Row, origin: str) -> float | None:
    cell = row["reward"]
    if cell is None or cell == "":
        return None
    reward = finite_number({"true": 1, "false": 0}.get(cell.lower(), cell) if isinstance(cell, str) else cell)
    if reward is None or abs(reward) > LARGEST_REWARD:
        raise _cell_error(
            row, "reward", origin, "a finite number within ±1e12, such as 0.5, or null for no reward"
        )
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
