"""The built-in task `arithmetic` holds sums that a 135M model can sometimes do, and so can learn."""

import operator
from collections.abc import Iterator
from typing import Any

from offbeat.seeds import derive_seed

EVAL_PROBLEMS = 200

# Each sign's operation, and its second operands. The first operand is 2 to 99.
_OPERATIONS = {
    "+": (operator.add, range(2, 12)),
    "-": (operator.sub, range(2, 12)),
    "×": (operator.mul, range(2, 6)),
}


def arithmetic_rows(role: str) -> Iterator[tuple[str, dict[str, Any]]]:
    # Ordered by a hash, not by `random.shuffle`, whose draws may change between Python versions.
    sums = sorted(_sums(), key=lambda parts: derive_seed("arithmetic", *parts))
    chosen = sums[EVAL_PROBLEMS:] if role == "train" else sums[:EVAL_PROBLEMS]
    for number, (first, sign, second, result) in enumerate(chosen, 1):
        row = {"prompt": f"What is {first} {sign} {second}?", "answer": str(result)}
        yield f"arithmetic {role} problem {number}", row


def _sums() -> list[tuple[int, str, int, int]]:
    """Lists every sum with its larger operand first, so that no answer is negative and 3 + 8 never repeats 8 + 3."""
    return [
        (first, sign, second, operation(first, second))
        for sign, (operation, seconds) in _OPERATIONS.items()
        for second in seconds
        for first in range(second, 100)
    ]
