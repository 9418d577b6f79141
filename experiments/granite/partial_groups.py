"""Works out from a run's rollouts what drawing half of each group first would have saved and lost.

python experiments/granite/partial_groups.py RUN [RUN ...]

A group's completions are independent, so its first half is what such a rule would have seen. Tokens are those that
the sampler computes: it has one row for completions that agree so far, and reads a shared prefix once a step.
"""

import itertools
import sys
from collections.abc import Callable

import offbeat

Group = list[dict]
RULES: dict[str, Callable[[Group], bool]] = {  # whether to draw the rest
    "always": lambda half: True,
    "never": lambda half: False,
    "if the rewards differ": lambda half: len({row["reward"] for row in half}) > 1,
    "unless the rewards differ": lambda half: len({row["reward"] for row in half}) == 1,
    "if the answers differ": lambda half: len({row["completion"] for row in half}) > 1,
    "unless all are right": lambda half: not all(row["correct"] for row in half),
}


def computed_tokens(groups: list[Group]) -> int:
    sequences = [row["prompt_ids"] + row["token_ids"][:-1] for group in groups for row in group]
    return len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)})


if __name__ == "__main__":
    steps = [
        [list(group) for _, group in itertools.groupby(run.rollouts(step), key=lambda row: row["group"])]
        for run in map(offbeat.Run, sys.argv[1:])
        for step in range(len(run.metrics))
    ]
    for name, goes_on in RULES.items():
        drawn = [[g if goes_on(half := g[: len(g) // 2]) else half for g in groups] for groups in steps]
        with_signal = [g for groups in drawn for g in groups if len({row["reward"] for row in g}) > 1]
        # The sum of a group's squared advantages is what it adds to the gradient's expected size.
        spread = sum(
            (row["reward"] - sum(r["reward"] for r in g) / len(g)) ** 2 for g in with_signal for row in g
        )
        episodes, tokens = sum(len(g) for groups in drawn for g in groups), sum(map(computed_tokens, drawn))
        print(
            f"{name}: {episodes} episodes, {tokens} tokens, {len(with_signal)} groups with signal, spread {spread:.0f}"
        )
