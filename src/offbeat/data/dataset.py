"""This module loads a run's training and evaluation problems together."""

import datetime
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import zip_longest
from typing import Any

from offbeat.config import Data, Source
from offbeat.config.sources import is_generator
from offbeat.data.generated import draw_rows
from offbeat.data.messages import prompt_identity
from offbeat.data.problems import load_problems
from offbeat.errors import InputError
from offbeat.records import Picture, Problem
from offbeat.seeds import derive_seed

_EVAL_ROWS = 100  # from a generator, unless eval.limit says otherwise
_HOLDOUT_AMONG = 1000  # a generator's first rows, so that a longer run holds out the same ones
_HASHED_ROWS = 8  # of a generator


@dataclass(frozen=True)
class Dataset:
    train: list[Problem]
    eval: dict[str, list[Problem]]
    fingerprint: str  # of the content, not of where it came from
    read: list[Problem]  # the training problems before any were held out


def load_data(
    data: Data, seed: int, for_program: bool = False, needed: int = 0, eval_limit: int | None = None
) -> Dataset:
    """Reads every source. A generator gives the `needed` training problems, and `eval_limit` for an eval set."""
    if data.holdout and not data.sources:
        raise InputError("data.holdout is a share of data.train, which is not set. Use data.eval instead.")
    if data.holdout and "holdout" in data.eval:
        raise InputError("data.holdout makes an eval set called holdout, and data.eval has one. Rename it.")

    def load(source: Source, name: str | None, role: str, count: int) -> list[Problem]:
        if is_generator(
            source
        ):  # hashed seeds lie far apart, and neighbouring ones may give the same problems
            key = f"data.{'mix' if name and role == 'train' else role}{f'.{name}' if name else ''}"
            source = draw_rows(source, count, derive_seed(seed, "generator", role, name or ""), key)
        problems = load_problems(source, data.for_source(name), role, for_program)
        return [replace(problem, source=name) for problem in problems] if name in data.mix else problems

    read, train, hashed, held = [], [], [], []
    for name, source in data.sources.items():
        endless = is_generator(source)
        read += (
            own := load(
                source, name, "train", max(needed, _HASHED_ROWS) + _HOLDOUT_AMONG * bool(data.holdout)
            )
        )
        if data.holdout:
            held.append(_hold_out(own[:_HOLDOUT_AMONG] if endless else own, data.holdout, seed, for_program))
            taken = {problem_identity(problem, for_program) for problem in held[-1]}
            own = [problem for problem in own if problem_identity(problem, for_program) not in taken]
        train += own
        hashed += own[:_HASHED_ROWS] if endless else own
    sets = {name: load(source, name, "eval", eval_limit or _EVAL_ROWS) for name, source in data.eval.items()}
    if held:  # the sources take turns, so that eval.limit keeps some of each
        sets["holdout"] = [problem for turn in zip_longest(*held) for problem in turn if problem]
    return Dataset(train, sets, _fingerprint(hashed, sets), read)


def _hold_out(problems: Sequence[Problem], share: float, seed: int, for_program: bool) -> list[Problem]:
    """Chooses a share of the problems, shuffled for `eval.limit`. Repeats of a prompt stay together."""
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
    return [problems[at] for at in held]


def problem_identity(problem: Problem, for_program: bool) -> str:
    """Returns a key that is equal for repeats. A program reads the whole row, so rows with one prompt can differ."""
    if for_program:
        return json.dumps(problem.columns, sort_keys=True, default=_stable_text)
    return " ".join([prompt_identity(problem.prompt), *(picture.digest for picture in problem.images)])


def _fingerprint(train: Sequence[Problem], sets: Mapping[str, Sequence[Problem]]) -> str:
    encode = json.JSONEncoder(sort_keys=True, default=_stable_text).encode
    digest = hashlib.sha256()
    for name, problems in [(None, train), *sorted(sets.items(), key=lambda named: named[0])]:
        digest.update(encode([name, len(problems)]).encode())
        for problem in problems:
            digest.update(encode([problem.prompt, problem.answer, problem.tools, problem.columns]).encode())
    return digest.hexdigest()


def _stable_text(value: Any) -> str:
    """Returns a value's text for hashing, or its type where the text would hold an address."""
    if isinstance(value, Picture):
        return value.digest
    stable = bytes | Decimal | datetime.date | datetime.time | datetime.timedelta
    return str(value) if isinstance(value, stable) else type(value).__name__
