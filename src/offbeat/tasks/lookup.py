"""The built-in task `lookup` asks for a person's code, which only a tool knows."""

from collections.abc import Iterator
from typing import Any

from offbeat.records import Message
from offbeat.seeds import derive_seed

EVAL_PROBLEMS = 100

_STARTS = "Al Ar Bel Car Cor Dan Del El Fer Gal Hel Is Jul Kar Lor Lu Mar Mel Nor Ol Ros Sal Tam Val Vic"
_ENDS = "a an ana en ia ian ice ie in ina is o on ora os us"


def code_of(name: str) -> int:
    """Gives each name a two-digit number that nothing about the name predicts."""
    return 10 + derive_seed("lookup", name) % 90


def _exchange(name: str) -> list[Message]:
    call = {"type": "function", "function": {"name": "lookup", "arguments": {"name": name}}}
    return [
        {"role": "user", "content": f"What is the code of {name}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "lookup", "content": str(code_of(name))},
        {"role": "assistant", "content": f"The code of {name} is {code_of(name)}."},
    ]


def lookup_rows(role: str, worked_example: bool = True) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the problems. Each has a right `completion`, for a supervised warm start."""
    names = [start + end for start in _STARTS.split() for end in _ENDS.split()]
    names.sort(key=lambda name: derive_seed("lookup order", name))
    for number, name in enumerate(names[EVAL_PROBLEMS:] if role == "train" else names[:EVAL_PROBLEMS], 1):
        question, *completion = _exchange(name)
        prompt = [*_exchange("Bob") * worked_example, question]
        yield (
            f"lookup {role} problem {number}",
            {"prompt": prompt, "completion": completion, "answer": str(code_of(name))},
        )
