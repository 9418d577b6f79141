"""This module builds the keywords that TRL and verl pass to a reward function, and reads what it returns."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from offbeat.config.fields import finite_number, shown
from offbeat.errors import InputError
from offbeat.records import Attempt, Problem
from offbeat.rewards.base import RewardContext, RewardResult


class ConventionError(Exception):
    """The function cannot be called on these rows, or what it returned cannot be matched to them."""


@dataclass(frozen=True)
class Signature:
    named: frozenset[str]
    required: frozenset[str]
    takes_any: bool  # it has **kwargs

    @property
    def is_verl(self) -> bool:
        return "solution_str" in self.named

    def select(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        if missing := self.required - set(offered):
            raise ConventionError(
                f"it needs {', '.join(sorted(missing))}, but there is only {', '.join(offered)}"
            )
        return {key: value for key, value in offered.items() if self.takes_any or key in self.named}


def read_signature(function: Callable[..., Any], name: str) -> Signature:
    """Reads a function's parameters, and refuses one that follows neither TRL's convention nor verl's."""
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
    is_trl = signature.takes_any or signature.named & {"completions", "completion_ids", "environments"}
    if not (is_trl or signature.is_verl):
        raise InputError(f"reward: {name} takes neither `completions` nor `solution_str`. {advice}")
    unknown = signature.required - set(verl_keywords(Attempt(Problem(""), "")))
    if signature.is_verl and unknown:
        raise InputError(
            f"reward: {name} needs {', '.join(sorted(unknown))}, which verl does not pass. {advice}"
        )
    return signature


def verl_keywords(attempt: Attempt, tokenizer: Any = None) -> dict[str, Any]:
    """Builds verl's keywords from a row's own `ground_truth` and `extra_info`, or else from the gold and the row."""
    columns = attempt.problem.columns
    reward_model, extra_info = columns.get("reward_model"), columns.get("extra_info")
    raw = reward_model if isinstance(reward_model, Mapping) else {}
    return {
        "data_source": columns.get("data_source", ""),
        "solution_str": tokenizer.decode(_ids(attempt), skip_special_tokens=True)
        if attempt.outcome
        else attempt.text,
        "ground_truth": raw.get("ground_truth", attempt.problem.answer),
        "extra_info": dict(extra_info if isinstance(extra_info, Mapping) else columns),
    }


def trl_keywords(attempts: Sequence[Attempt], context: RewardContext, signature: Signature) -> dict[str, Any]:
    problems = [attempt.problem for attempt in attempts]
    names = dict.fromkeys(name for problem in problems for name in problem.columns)
    keywords: dict[str, Any] = {
        name: [problem.columns.get(name) for problem in problems]
        for name in names
        if isinstance(name, str) and name not in ("prompt", "completion")
    }
    keywords |= {
        "answer": [problem.columns.get("answer", problem.answer) for problem in problems],
        "prompts": [problem.prompt for problem in problems],
        "completions": [_as_completion(attempt) for attempt in attempts],
        "completion_ids": [_ids(attempt) for attempt in attempts],
        "trainer_state": SimpleNamespace(global_step=context.step, max_steps=context.total_steps),
    }
    environments = [attempt.outcome and attempt.outcome.environment for attempt in attempts]
    if any(environment is not None for environment in environments):
        keywords["environments"] = environments
    if "processing_class" in signature.named:  # TRL does not pass it, so only those who ask get it
        keywords["processing_class"] = context.tokenizer
    return keywords


def _ids(attempt: Attempt) -> list[int]:
    return list((attempt.outcome or attempt).token_ids)  # a copy, since these are trained on


def _as_completion(attempt: Attempt) -> str | list[dict[str, Any]]:
    if attempt.outcome:
        return copy.deepcopy(attempt.outcome.messages)
    is_chat = not isinstance(attempt.problem.prompt, str)
    return [{"role": "assistant", "content": attempt.text}] if is_chat else attempt.text


def read_trl_result(result: Any, count: int, extra: Mapping[str, Sequence[Any]]) -> list[RewardResult]:
    values = _plain(result)
    if not isinstance(values, list | tuple):
        raise ConventionError(f"it returned {shown(result)}, not a list with one reward per completion")
    if len(values) != count:
        raise ConventionError(f"it returned {len(values)} rewards for {count} completions")
    for column, logged in extra.items():
        if len(logged) != count:
            raise ConventionError(f"log_extra({column!r}) got {len(logged)} values for {count} completions")
    return [
        _as_result(value, {column: logged[index] for column, logged in extra.items()})
        for index, value in enumerate(values)
    ]


def read_verl_result(result: Any) -> RewardResult:
    if isinstance(result, Mapping):
        if "score" not in result:
            return RewardResult(None, f"it returned {shown(result)}, which has no `score`")
        return _as_result(result["score"], {key: value for key, value in result.items() if key != "score"})
    if result is None:  # verl has no "does not apply", so this is a forgotten `return`
        return RewardResult(None, "it returned None, not a number")
    return _as_result(result, {})


def _as_result(value: Any, extra: Mapping[str, Any]) -> RewardResult:
    extra = {str(key): _plain(item) for key, item in extra.items()}
    number = None if isinstance(value, str | bytes) else finite_number(value)
    if number is None and value is not None:
        return RewardResult(None, f"it returned {shown(value)}, not a finite number", extra)
    return RewardResult(number, extra=extra)


def _plain(value: Any) -> Any:
    """Turns arrays and tensors into lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
