"""Gives each episode its own state of `random` and `numpy.random`, although episodes run at the same time.

While a run lasts, those modules' functions look up the generator of the episode that calls them. Outside
an episode they do what they always did.
"""

import contextlib
import contextvars
import functools
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_generators: contextvars.ContextVar[dict[Any, Any]] = contextvars.ContextVar("generators")
_KINDS = {random: random.Random, np.random: np.random.RandomState}


def seeded_context(seed: int) -> contextvars.Context:
    """Make the context in which an episode's code runs."""
    context = contextvars.copy_context()
    context.run(_generators.set, {module: kind(seed % 2**32) for module, kind in _KINDS.items()})
    return context


def _by_episode(module: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(shared := getattr(module, name))
    def draw(*arguments: Any, **keywords: Any) -> Any:
        own = _generators.get(None)
        return (getattr(own[module], name) if own else shared)(*arguments, **keywords)

    return draw


@contextlib.contextmanager
def separate_draws() -> Iterator[None]:
    """Replace the functions in every module that holds one, since `from random import choice` makes a copy."""
    replacements = {
        id(getattr(module, name)): _by_episode(module, name)
        for module, kind in _KINDS.items()
        for name in module.__all__
        if hasattr(kind, name)
    }
    replaced = [
        (vars(module), name, value)
        for module in list(sys.modules.values())
        if type(module) is types.ModuleType
        for name, value in list(vars(module).items())
        if id(value) in replacements
    ]
    for names, name, value in replaced:
        names[name] = replacements[id(value)]
    try:
        yield
    finally:
        for names, name, value in replaced:
            names[name] = value
