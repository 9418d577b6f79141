"""This module notices a reward function that reads messages where it gets text, or the other way round."""

import contextlib
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

ADVICE = (
    'Write `completion` in place of `completion[0]["content"]`, or make each prompt a list of messages, '
    'such as [{"role": "user", "content": "…"}].'
)


def reads_messages(function: Callable[..., Any]) -> bool:
    """Says whether a function's source, or that of a helper in its file, names a message's key without testing types.

    Only such a function is given a trial call, because a call may cost money or be counted.
    """
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    functions: list[Any] = [function if inspect.isroutine(function) else type(function).__call__]
    for one in functions:  # which grows
        with contextlib.suppress(OSError, TypeError):  # it has no source
            source, scope = inspect.getsource(one), one.__globals__
            if re.search(r"[\[(]['\"](content|role)['\"]", source) and not re.search(
                r"\b(isinstance|type)\(", source
            ):
                return True
            helpers = filter(inspect.isfunction, map(scope.get, set(re.findall(r"\w+", source))))
            functions += [
                helper for helper in helpers if helper.__globals__ is scope and helper not in functions
            ]
    return False


def took_text_for_messages(error: BaseException) -> bool:
    return bool(re.match(r"string indices must be|'str' object has no attribute 'get'", str(error)))


def hint(error: BaseException) -> str:
    """Returns what to add to a failure that may come from mixing up text and messages."""
    mixed_up = took_text_for_messages(error) or re.search(r"'list' object has no attr|got 'list'", str(error))
    return "; completions are text if the prompts are, and otherwise lists of messages" if mixed_up else ""
