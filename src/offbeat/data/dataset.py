"""This module loads a run's training and evaluation problems together."""

import datetime
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from offbeat.config import Data
from offbeat.data.messages import prompt_identity
from offbeat.data.problems import load_problems
from offbeat.errors import InputError
from offbeat.records import Problem
from offbeat.seeds import derive_seed


@dataclass(frozen=True)
class Dataset:
    train: list[Problem]
    eval: dict[str, list[Problem]]
    fingerprint: str  # of the content, not of where it came from


def load_data(data: Data, seed: int, for_program: bool = False) -> Dataset:
    train = [] if data.train is None else load_problems(data.train, data, "train", for_program)
    return build_dataset(train, data, seed, for_program)


def build_dataset(train: list[Problem], data: Data, seed: int, for_program: bool = False) -> Dataset:
    """Does what `load_data` does, for a caller that has read `data.train` already."""
    sets = {name: load_problems(source, data, "eval", for_program) for name, source in data.eval.items()}
    if data.holdout:
        if data.train is None:
            raise InputError(
                "data.holdout is a share of data.train, which is not set. Use data.eval instead."
            )
        if "holdout" in sets:
            raise InputError(
                "data.holdout makes an eval set called holdout, and data.eval has one. Rename it."
            )
        train, sets["holdout"] = _hold_out(train, data.holdout, seed, for_program)
    return Dataset(train, sets, _fingerprint(train, sets))


def _hold_out(
    problems: Sequence[Problem], share: float, seed: int, for_program: bool
) -> tuple[list[Problem], list[Problem]]:
    """Splits off a share of the problems, shuffled for `eval.limit`. Repeats of a prompt stay together."""
    repeats = defaultdict(list)
    for at, problem in enumerate(problems):
        repeats[problem_identity(problem, for_program)].append(at)
    if len(repeats) < 2:
        raise InputError(
            "data.holdout needs two different prompts or more in data.train. Add rows, or set it to 0."
        )
    wanted = max(1, round(share * len(problems)))
    held: list[int] = []
    for prompt in sorted(repeats, key=lambda prompt: derive_seed(seed, "holdout", prompt))[:-1]:
        if len(held) >= wanted:
            break
        held += repeats[prompt]
    taken = set(held)
    return [problem for at, problem in enumerate(problems) if at not in taken], [problems[at] for at in held]


def problem_identity(problem: Problem, for_program: bool) -> str:
    """Returns a key that is equal for repeats. A program reads the whole row, so rows with one prompt can differ."""
    if for_program:
        return json.dumps(problem.columns, sort_keys=True, default=_stable_text)
    return prompt_identity(problem.prompt)


def _fingerprint(train: Sequence[Problem], sets: Mapping[str, Sequence[Problem]]) -> str:
    encode = json.JSONEncoder(sort_keys=True, default=_stable_text).encode
    digest = hashlib.sha256()
    for name, problems in [(None, train), *sorted(sets.items(), key=lambda named: named[0])]:
        digest.update(encode([name, len(problems)]).encode())
        for problem in problems:
            digest.update(encode([problem.prompt, problem.answer, problem.tools, problem.columns]).encode())
    return digest.hexdigest()


def _stable_text(value: Any) -> str:
    """Returns a value's text for hashing, or its type where the text would hold an address, as an image's does."""
    stable = bytes | Decimal | datetime.date | datetime.time | datetime.timedelta
    return str(value) if isinstance(value, stable) else type(value).__name__
