"""This module notices a reward function that reads messages where it gets text, or the other way round."""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any

ADVICE = (
    'Write `completion` in place of `completion[0]["content"]`, or make each prompt a list of messages, '
    'such as [{"role": "user", "content": "…"}].'
)


def reads_messages(function: Callable[..., Any]) -> bool:
    """Says whether a function's code, or that of a helper in its file, names a message's key without testing types.

    Only such a function is given a trial call, because a call may cost money or be counted.
    """
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    function = function if hasattr(function, "__code__") else type(function).__call__
    if not hasattr(function, "__code__"):
        return False
    codes, scope = list(_with_nested(function.__code__)), function.__globals__
    for code in codes:  # which grows
        for helper in map(scope.get, code.co_names):
            if inspect.isfunction(helper) and helper.__globals__ is scope and helper.__code__ not in codes:
                codes += _with_nested(helper.__code__)
    return any(
        {"content", "role"}.intersection(code.co_consts) and not {"isinstance", "type"} & set(code.co_names)
        for code in codes
    )


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def took_text_for_messages(error: BaseException) -> bool:
    return bool(re.match(r"string indices must be|'str' object has no attribute 'get'", str(error)))


def hint(error: BaseException) -> str:
    """Returns what to add to a failure that may come from mixing up text and messages."""
    mixed_up = took_text_for_messages(error) or re.search(r"'list' object has no attr|got 'list'", str(error))
    return "; completions are text if the prompts are, and otherwise lists of messages" if mixed_up else ""
