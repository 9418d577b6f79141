"""Measure the `math` reward beside math-verify, on responses whose labels are known.

    python benchmarks/grader.py VERIFIER_FOLDER [--references gsm8k/test.jsonl math500/test.jsonl]

The folder holds JSON Lines files with `gold`, `response` and `correct`. Both graders get the same text, and
start up before they are timed.
"""

import argparse
import json
import logging
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from math_verify import parse, verify

from offbeat.config.rewards import Reward
from offbeat.records import Problem, Trajectory
from offbeat.rewards import Scorer

Pair = tuple[str, str]  # a response and its gold
Case = tuple[Pair, bool]
Grader = Callable[[list[Pair]], list[bool]]

MISLABELLED_LINES = {
    "qwen_math_cot": {346},
    "hardverify_math": {64, 111, 169, 183, 213, 220, 267, 269, 291, 319},
}
BARE_RESPONSES = {"hardverify_math"}
WARM_UP = r"\boxed{\sqrt{4}}", "$2$"
MONSTERS = {"power tower": "9^{9^{9^9}}", "10,000 nested braces": "{" * 10_000 + "1" + "}" * 10_000}


def ours(scorer: Scorer, pairs: list[Pair]) -> list[bool]:
    scores, _ = scorer.score([Trajectory(Problem("", gold), response) for response, gold in pairs])
    return [score.correct for score in scores]


def math_verify(pairs: list[Pair]) -> list[bool]:
    return [verify(parse(gold), parse(response)) for response, gold in pairs]


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def boxed(answer: str) -> str:
    return f"\\boxed{{{answer}}}"


def delimited(gold: str) -> str:
    """math-verify reads LaTeX only between dollar signs."""
    return gold if re.search(r"(?<!\\)\$", gold) else f"${gold}$"


def labelled_cases(path: Path) -> list[Case]:
    present = boxed if path.stem in BARE_RESPONSES else str
    return [
        ((present(row["response"]), delimited(row["gold"])), row["correct"])
        for line, row in enumerate(read_rows(path), start=1)
        if line not in MISLABELLED_LINES.get(path.stem, ())
    ]


def reference_cases(path: Path) -> list[Case]:
    """MATH has a `solution` and an `answer`. GSM8K's `answer` is the solution, with the gold after ####."""
    return [
        ((row.get("solution", row["answer"]), delimited(row["answer"].rpartition("####")[2].strip())), True)
        for row in read_rows(path)
    ]


def measure(grader: Grader, cases: list[Case]) -> str:
    start = time.perf_counter()
    verdicts = grader([pair for pair, _ in cases])
    seconds = time.perf_counter() - start
    errors = [label for (_, label), verdict in zip(cases, verdicts, strict=True) if verdict != label]
    right = sum(label for _, label in cases)
    return f"{errors.count(True)} of {right} | {errors.count(False)} of {len(cases) - right} | {seconds:.2f}"


def slowest(grader: Grader, cases: list[Case]) -> float:
    seconds = []
    for pair, _ in cases:
        start = time.perf_counter()
        grader([pair])
        seconds.append(time.perf_counter() - start)
    return max(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--references", type=Path, nargs="*", default=[], help="GSM8K or MATH files")
    arguments = parser.parse_args()
    sets = {path.stem: labelled_cases(path) for path in sorted(arguments.folder.glob("*.jsonl"))}
    if not sets:
        parser.error(f"{arguments.folder} holds no .jsonl files")
    sets |= {
        f"{path.parent.name}/{path.stem} solutions": reference_cases(path) for path in arguments.references
    }
    sets |= {name: [((boxed(answer), "$2$"), False)] for name, answer in MONSTERS.items()}

    logging.disable()  # math-verify logs the whole of each answer that times out
    print("| Set | Grader | Right answers missed | Wrong answers accepted | Seconds |\n|---|---|---|---|---|")
    with Scorer([Reward(fn="math")]) as scorer:
        graders: dict[str, Grader] = {"offbeat": partial(ours, scorer), "math-verify": math_verify}
        for grader in graders.values():
            grader([WARM_UP])
        for name, cases in sets.items():
            for label, grader in graders.items():
                print(f"| {name} | {label} | {measure(grader, cases)} |", flush=True)
    with Scorer([Reward(fn="math")]) as scorer:  # a new worker, which remembers no answer
        print(f"\nStarting a worker takes {slowest(partial(ours, scorer), [(WARM_UP, True)]):.2f} s.")
        everything = [case for cases in sets.values() for case in cases]
        print(f"The slowest answer takes {slowest(partial(ours, scorer), everything):.2f} s.")


if __name__ == "__main__":
    main()
