"""Loads a researcher's own advantage, mask and weight, and checks what they return."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from offbeat.algorithms.turns import observations, turn_rewards
from offbeat.config import Algorithm
from offbeat.config.plugins import split_plugin
from offbeat.errors import InputError
from offbeat.records import Trajectory
from offbeat.usercode import load_plugin

T = TypeVar("T")


class OwnFunction:
    """Calls a user's function of tensors, and names it as `key` if it fails or returns the wrong shape."""

    def __init__(
        self,
        function: Callable[..., Any],
        key: str,
        options: dict[str, Any] | None = None,
        differentiable: bool = False,
    ) -> None:
        self.function, self.key, self.differentiable = bind(function, options or {}), key, differentiable
        self.parameters = inspect.signature(function).parameters.keys() - self.function.keywords.keys()

    def call(self, read: Callable[[Any], T], *tensors: Tensor, **details: Any) -> T:
        """Give what `read` makes of the result. `details` are passed on only if the function names them."""
        try:
            asked = {name: value for name, value in details.items() if name in self.parameters}
            return read(self.function(*tensors, **asked))
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.key} failed with {type(error).__name__}: {error}") from error

    def __call__(self, *tensors: Tensor) -> Tensor:
        result = self.call(functools.partial(torch.as_tensor, device=tensors[0].device), *tensors)
        if result.shape != tensors[0].shape:
            raise InputError(
                f"{self.key} must return {len(tensors[0])} values, but gave shape {list(result.shape)}."
            )
        if self.differentiable and not result.requires_grad:
            raise InputError(f"{self.key} has no gradient. Compute it from logp, with torch's operations.")
        return result


def own_advantages(function: OwnFunction, rewards: Tensor, episodes: Sequence[Trajectory]) -> list[Any]:
    """Give each episode's advantage: a number, or a list with one for each turn or each of the model's tokens."""
    details = {name: make(episodes) for name, make in _DETAILS.items() if name in function.parameters}
    found = _one_each(function, rewards, **details)
    for value, one in zip(found, episodes, strict=False):
        if value.ndim and value.shape not in ((len(one.turns),), (one.length,)):
            raise InputError(
                f"{function.key} gave shape {list(value.shape)} for an episode of {len(one.turns)} turns and "
                f"{one.length} tokens. Give a number, or one for each turn, or one for each token."
            )
    return [value.tolist() for value in found]


def _one_each(function: OwnFunction, rewards: Tensor, **details: Any) -> list[Tensor]:
    def read(result: Any) -> Tensor | list[Tensor]:
        return list(map(_doubles, result)) if isinstance(result, list | tuple) else _doubles(result)

    found = function.call(read, rewards, **details)
    if (shape := [len(found)] if isinstance(found, list) else list(found.shape))[:1] != [len(rewards)]:
        raise InputError(f"{function.key} must return {len(rewards)} values, but gave shape {shape}.")
    return list(found)


def _doubles(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64)


def _parts(episodes: Sequence[Trajectory]) -> dict[str, Tensor]:
    """Give each reward's values by its name, with NaN where it does not apply."""
    names = dict.fromkeys(name for one in episodes for name in one.score.parts)
    columns = {name: [one.score.parts.get(name) for one in episodes] for name in names}
    return {name: _doubles([torch.nan if x is None else x for x in own]) for name, own in columns.items()}


# A user's advantage may name any of these beside a group's rewards.
_DETAILS: dict[str, Callable[[Sequence[Trajectory]], Any]] = {
    "lengths": lambda episodes: _doubles([one.length for one in episodes]),
    "parts": _parts,
    "turn_rewards": lambda episodes: [_doubles(turn_rewards(one)) for one in episodes],
    "observations": lambda episodes: list(map(observations, episodes)),
    "token_ids": lambda episodes: [
        [x for turn in one.turns for x in one.segments[turn.segment].token_ids[turn.start : turn.end]]
        for one in episodes
    ],
}


def bind(function: Callable[..., Any], options: dict[str, Any]) -> functools.partial[Any]:
    """Give a function the options that it names, or all of them if it takes **keywords."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    named = list(parameters)[1:]
    wanted = {k: v for k, v in options.items() if (takes_all or k in named) and k != "advantage"}
    return functools.partial(function, **wanted)


def own_functions(algorithm: Algorithm) -> dict[str, OwnFunction]:
    """Load the functions by role, with their options, and try each once so that a slip shows at start-up."""
    own = {}
    for role in ("advantage", "mask", "weight"):
        spec, key = getattr(algorithm, role), f"algorithm.{role}"
        if callable(spec) or split_plugin(spec):
            own[role] = OwnFunction(
                spec if callable(spec) else load_plugin(spec, key), key, algorithm.options
            )
        elif ":" in spec:
            raise InputError(f"{key} was a Python function, which a run cannot store. Pass it again.")
    if unused := set(algorithm.options).difference(*(one.function.keywords for one in own.values())):
        raise InputError(f"algorithm.options.{min(unused)} is taken by none of your functions. Remove it.")
    trial = torch.tensor([1.0, 0.5, 2.0])
    for role, function in own.items():
        if role != "advantage":
            function(trial, trial - 1)
        elif function.parameters & _DETAILS.keys() <= {"lengths"}:  # the others need real episodes
            _one_each(function, trial.double(), lengths=2 * trial.double())
    return own
