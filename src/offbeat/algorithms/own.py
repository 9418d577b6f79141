"""Loads a researcher's own advantage, mask and weight, and checks what they return."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offbeat.config import Algorithm
from offbeat.config.plugins import split_plugin
from offbeat.errors import InputError
from offbeat.usercode import load_plugin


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

    def __call__(self, *tensors: Tensor, **details: Any) -> Tensor:
        """`details` are passed on only if the function names them."""
        try:
            asked = {name: value for name, value in details.items() if name in self.parameters}
            result = torch.as_tensor(self.function(*tensors, **asked), device=tensors[0].device)
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.key} failed with {type(error).__name__}: {error}") from error
        if result.shape != tensors[0].shape:
            raise InputError(
                f"{self.key} must return {len(tensors[0])} values, but gave shape {list(result.shape)}."
            )
        if self.differentiable and not result.requires_grad:
            raise InputError(f"{self.key} has no gradient. Compute it from logp, with torch's operations.")
        return result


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
        elif "parts" not in function.parameters:  # whose names are not known here
            function(trial.double(), lengths=2 * trial.double())
    return own
