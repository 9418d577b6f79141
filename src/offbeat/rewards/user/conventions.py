"""This module builds the keywords that TRL, verl and OpenRLHF pass to a reward function, and reads what it returns."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from offbeat.config.fields import finite_number, shown
from offbeat.errors import InputError
from offbeat.pictures import row_for_users
from offbeat.records import LARGEST_REWARD, Problem, Trajectory, as_text
from offbeat.rewards.base import RewardContext, RewardResult

LARGEST_METRIC = 1e100  # in size, so that sums and squares stay finite


class ConventionError(Exception):
    """The function cannot be called on these rows, or what it returned cannot be matched to them."""


@dataclass(frozen=True)
class Signature:
    named: frozenset[str]
    required: frozenset[str]
    takes_any: bool  # it has **kwargs

    @property
    def form(self) -> str | None:
        """This names the convention that the parameters follow."""
        if "solution_str" in self.named:
            return "verl"
        if self.named & {"completions", "completion_ids", "environments"}:
            return "trl"
        if "solution_strs" in self.named:
            return "verl_batch"
        return "openrlhf" if "queries" in self.named else "trl" if self.takes_any else None

    def takes(self, keyword: str) -> bool:
        return self.takes_any or keyword in self.named

    def select(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        if missing := self.required - set(offered):
            raise ConventionError(
                f"it needs {', '.join(sorted(missing))}, but there is only {', '.join(offered)}"
            )
        return {key: value for key, value in offered.items() if self.takes(key)}


def read_signature(function: Callable[..., Any], name: str) -> Signature:
    """Reads a function's parameters, and refuses one that follows none of the conventions."""
    advice = (
        f"Write {name}(completions, answer, **columns) and return a list, as for TRL, "
        f"or {name}(data_source, solution_str, ground_truth, extra_info) and return a number, as for verl."
    )
    if inspect.isclass(function):
        raise InputError(f"reward: {name} is a class. Pass an instance of it, or a function. {advice}")
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise InputError(f"reward: the parameters of {name} cannot be read. {advice}") from None
    if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
        raise InputError(f"reward: {name} has positional-only parameters, but is called by keyword. {advice}")
    keywords = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    signature = Signature(
        named=frozenset(p.name for p in keywords),
        required=frozenset(p.name for p in keywords if p.default is p.empty),
        takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )
    if signature.form is None:
        raise InputError(f"reward: {name} takes neither `completions` nor `solution_str`. {advice}")
    blank = Trajectory(Problem(""), "")
    library, passed = {
        "verl": ("verl", verl_keywords(blank)),
        "verl_batch": ("verl", verl_batch_keywords([blank])),
        "openrlhf": ("OpenRLHF", openrlhf_keywords([blank])),
    }.get(signature.form, ("TRL", signature.required))  # TRL passes every column
    if unknown := signature.required - set(passed):
        raise InputError(
            f"reward: {name} needs {', '.join(sorted(unknown))}, which {library} does not pass. {advice}"
        )
    return signature


def verl_keywords(trajectory: Trajectory, tokenizer: Any = None) -> dict[str, Any]:
    """Builds verl's keywords from a row's own `ground_truth` and `extra_info`, or else from the gold and the row."""
    columns = row_for_users(trajectory.problem)
    reward_model, extra_info = columns.get("reward_model"), columns.get("extra_info")
    raw = reward_model if isinstance(reward_model, Mapping) else {}
    return {
        "data_source": columns.get("data_source", ""),
        "solution_str": _response(trajectory, tokenizer, skip_special_tokens=True),
        "ground_truth": _copied(raw.get("ground_truth", trajectory.problem.answer)),
        "extra_info": _copied(dict(extra_info if isinstance(extra_info, Mapping) else columns)),
    }


def verl_batch_keywords(trajectories: Sequence[Trajectory], tokenizer: Any = None) -> dict[str, Any]:
    rows = [verl_keywords(trajectory, tokenizer) for trajectory in trajectories]
    return {f"{name}s": [row[name] for row in rows] for name in rows[0]}


def openrlhf_keywords(trajectories: Sequence[Trajectory], tokenizer: Any = None) -> dict[str, Any]:
    """Builds OpenRLHF's keywords. A query is the prompt as the model saw it, and then the response."""
    exactly = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
    prompts, queries = [], []
    for trajectory in trajectories:
        ids, given = trajectory.first.prompt_ids, trajectory.problem.prompt
        if not isinstance(given, str):
            given = "".join(f"{message['content']}\n" for message in given)
        prompts.append(tokenizer.decode(ids, **exactly) if ids and tokenizer is not None else given)
        queries.append(prompts[-1] + _response(trajectory, tokenizer, **exactly))
    labels = [_copied(one.problem.columns.get("label", one.problem.answer)) for one in trajectories]
    return {"queries": queries, "prompts": prompts, "labels": labels}


def trl_keywords(
    trajectories: Sequence[Trajectory], context: RewardContext, signature: Signature
) -> dict[str, Any]:
    problems = [trajectory.problem for trajectory in trajectories]
    rows = list(map(row_for_users, problems))
    names = dict.fromkeys(name for row in rows for name in row)
    keywords: dict[str, Any] = {
        name: [row.get(name) for row in rows]
        for name in names
        if isinstance(name, str) and name not in ("prompt", "completion")
    }
    keywords |= {name: list(map(_copied, keywords[name])) for name in keywords if signature.takes(name)}
    keywords |= {
        "answer": [_copied(problem.columns.get("answer", problem.answer)) for problem in problems],
        "prompts": [_copied(problem.prompt) for problem in problems],
        "completions": [_as_completion(trajectory) for trajectory in trajectories],
        "completion_ids": [trajectory.token_ids for trajectory in trajectories],
        "trainer_state": SimpleNamespace(
            global_step=context.step, max_steps=context.total_steps, epoch=context.epoch
        ),
    }
    environments = [trajectory.environment for trajectory in trajectories]
    if any(environment is not None for environment in environments):
        keywords["environments"] = environments
    return keywords


def _copied(value: Any) -> Any:
    """Copies a row's value, since later steps use the row again, and a function may change its arguments."""
    try:
        return copy.deepcopy(value)
    except TypeError:  # such as a connection, in rows that were passed in from Python
        return value


def _response(trajectory: Trajectory, tokenizer: Any, **decoding: bool) -> str:
    """Gives a completion, the text that an agent returned, or else the text of a whole episode."""
    if not trajectory.env or trajectory.text_is_returned:
        return trajectory.text
    if tokenizer is None or not trajectory.token_ids:  # as from a hosted model, or a stored answer
        return as_text(trajectory)
    return tokenizer.decode(trajectory.token_ids, **decoding)


def _as_completion(trajectory: Trajectory) -> str | list[dict[str, Any]]:
    is_chat = trajectory.env or not isinstance(trajectory.problem.prompt, str)
    return copy.deepcopy(trajectory.replies) if is_chat else trajectory.text


def one_each(result: Any, count: int) -> Sequence[Any]:
    values = _plain(result)
    if not isinstance(values, list | tuple):
        raise ConventionError(f"it returned {shown(result)}, not a list with one reward per completion")
    if len(values) != count:
        raise ConventionError(f"it returned {len(values)} rewards for {count} completions")
    return values


def read_trl_result(result: Any, count: int, extra: Mapping[str, Sequence[Any]]) -> list[RewardResult]:
    values = one_each(result, count)
    for column, logged in extra.items():
        if len(logged) != count:
            raise ConventionError(f"log_extra({column!r}) got {len(logged)} values for {count} completions")
    return [
        as_result(value, {column: logged[index] for column, logged in extra.items()})
        for index, value in enumerate(values)
    ]


def read_openrlhf_result(result: Any, count: int) -> tuple[list[RewardResult], list[tuple[str, float]]]:
    """Reads rewards, or a dict of `rewards`, `scores` and `extra_logs`. The last two become metrics."""
    logs = {}
    if isinstance(result, Mapping) and "rewards" in result:
        logs = {"scores": result.get("scores")} | dict(result.get("extra_logs") or {})
        result = result["rewards"]
    metrics = [(str(name), finite_number(value)) for name in logs for value in _listed(logs[name])]
    results = read_trl_result(_listed(result), count, {})
    return results, [(name, value) for name, value in metrics if value is not None]


def _listed(value: Any) -> Sequence[Any]:
    return plain if isinstance(plain := _plain(value), list | tuple) else [plain]


def read_verl_result(result: Any) -> RewardResult:
    if isinstance(result, Mapping):
        if "score" not in result:
            return RewardResult(None, f"it returned {shown(result)}, which has no `score`")
        return as_result(result["score"], {key: value for key, value in result.items() if key != "score"})
    if result is None:  # verl has no "does not apply", so this is a forgotten `return`
        return RewardResult(None, "it returned None, not a number")
    return as_result(result, {})


def numbers_in(extra: Mapping[str, Any]) -> list[tuple[str, float]]:
    """Picks the entries that can be metrics: {"acc": True, "pred": "7"} gives [("acc", 1.0)]."""
    numbers = ((name, value) for name, value in extra.items() if isinstance(value, int | float))
    return [(name, float(value)) for name, value in numbers if abs(value) <= LARGEST_METRIC]


def as_result(value: Any, extra: Mapping[str, Any]) -> RewardResult:
    extra = {str(key): _plain(item) for key, item in extra.items()}
    number = None if isinstance(value, str | bytes) else finite_number(value)
    if number is None and value is not None:
        return RewardResult(None, f"it returned {shown(value)}, not a finite number", extra)
    if abs(number or 0) > LARGEST_REWARD:
        return RewardResult(
            None, f"it returned {number:g}, and a reward must be within ±{LARGEST_REWARD:g}", extra
        )
    return RewardResult(number, extra=extra)


def _plain(value: Any) -> Any:
    """Turns arrays and tensors into lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
