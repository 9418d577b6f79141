"""This module loads a run's training and evaluation problems together."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from offbeat.config import Data, Source
from offbeat.config.sources import is_generator
from offbeat.data.duplicates import overlap, problem_identity, stable_text
from offbeat.data.generated import draw_rows
from offbeat.data.problems import load_problems
from offbeat.data.split import hold_out, hold_out_by_seed, on_training_data
from offbeat.errors import InputError
from offbeat.formats import upgrades
from offbeat.records import Problem
from offbeat.seeds import derive_seed

_EVAL_ROWS = 100  # from a generator, unless eval.limit says otherwise
_HOLDOUT_AMONG = 1000  # a generator's first rows, so that a longer run holds out the same ones
_HASHED_ROWS = 8  # of a generator
_MORE_DRAWS = (
    1,
    2,
    8,
    32,
)  # times the rows that are needed, until a generator has given enough that may be kept


@dataclass(frozen=True)
class Dataset:
    train: list[Problem]
    eval: dict[str, list[Problem]]
    fingerprint: str  # of the content, not of where it came from
    read: list[Problem]  # the training problems before any were held out or left out
    left_out: list[Problem]  # of training, since an eval set has them too
    on_training_data: list[str]  # the eval sets that name a training source itself

    @property
    def unseen(self) -> list[list[Problem]]:
        """These are the eval sets whose problems must not be trained on."""
        return [problems for name, problems in self.eval.items() if name not in self.on_training_data]


def load_data(
    data: Data, seed: int, for_program: bool = False, needed: int = 0, eval_limit: int | None = None
) -> Dataset:
    """Reads every source. A generator gives the `needed` training problems, and `eval_limit` for an eval set."""
    if data.holdout and not data.sources:
        raise InputError("data.holdout is a share of data.train, which is not set. Use data.eval instead.")
    if data.holdout and "holdout" in data.eval:
        raise InputError("data.holdout makes an eval set called holdout, and data.eval has one. Rename it.")
    endless = {name for name, source in data.sources.items() if is_generator(source)}

    released: dict[
        int, tuple[Problem, Problem]
    ] = {}  # by its id, each problem and its form under `data.version` 1

    def load(source: Source, name: str | None, role: str, count: int) -> list[Problem]:
        if is_generator(source):
            key = f"data.{'mix' if name and role == 'train' else role}{f'.{name}' if name else ''}"
            # Hashed seeds lie far apart, and neighbouring ones may give the same problems.
            source = draw_rows(source, count, derive_seed(seed, "generator", role, name or ""), key)
        problems = load_problems(source, data.for_source(name), role, for_program)
        problems = [replace(problem, source=name) for problem in problems] if name in data.mix else problems
        if data.version == 1:
            with upgrades.as_released():
                then = load_problems(source, data.for_source(name), role, for_program)
            released.update((id(one), (one, old)) for one, old in zip(problems, then, strict=True))
        return problems

    def as_hashed(problems: list[Problem]) -> list[Problem]:
        return [released[id(one)][1] for one in problems] if data.version == 1 else problems

    def split(name: str | None, own: list[Problem]) -> tuple[list[Problem], list[Problem]]:
        """Returns the problems that are held out, and those that are left."""
        among = _HOLDOUT_AMONG if name in endless else len(own)
        if not data.holdout:
            return [], own
        if data.version == 1:
            held = hold_out_by_seed(as_hashed(own)[:among], data.holdout, seed, for_program)
            keys = [problem_identity(problem, for_program) for problem in as_hashed(own)]
            taken = {keys[at] for at in held}
            return [own[at] for at in held], [
                one for one, key in zip(own, keys, strict=True) if key not in taken
            ]
        places = dict.fromkeys(hold_out(own, data.holdout, among))
        return [own[at] for at in places if at < among], [
            one for at, one in enumerate(own) if at not in places
        ]

    # A generator's first rows decide how its problems are told apart, however long the run is.
    least = _EVAL_ROWS if data.version > 1 and data.eval else _HASHED_ROWS
    count = max(needed, least) + _HOLDOUT_AMONG * bool(data.holdout)
    read = {name: load(source, name, "train", count) for name, source in data.sources.items()}
    sides = {name: split(name, own) for name, own in read.items()}
    sets = {name: load(source, name, "eval", eval_limit or _EVAL_ROWS) for name, source in data.eval.items()}
    if data.holdout:  # the sources take turns, so that eval.limit keeps some of each
        turns = zip_longest(*(held for held, _ in sides.values()))
        sets["holdout"] = [problem for turn in turns for problem in turn if problem]

    found = Dataset([], sets, "", [], [], on_training_data(data.eval, data.sources.values()))
    hashed: list[Problem] = []
    for name, source in data.sources.items():
        for times in _MORE_DRAWS:
            own = read[name] if times == 1 else load(source, name, "train", times * count)
            rest = (sides[name] if times == 1 else split(name, own))[1]
            unseen = found.unseen if data.version > 1 else []
            shared = overlap(rest, unseen, for_program, _EVAL_ROWS if name in endless else None)
            kept = [problem for problem, is_shared in zip(rest, shared, strict=True) if not is_shared]
            if name not in endless or not unseen or len(kept) >= needed or len(own) < times * count:
                break
        found.read.extend(own)
        found.train.extend(kept)
        found.left_out.extend(problem for problem, is_shared in zip(rest, shared, strict=True) if is_shared)
        hashed += rest[:_HASHED_ROWS] if name in endless else kept
    return replace(
        found,
        fingerprint=_fingerprint(as_hashed(hashed), {name: as_hashed(one) for name, one in sets.items()}),
    )


def _fingerprint(train: Sequence[Problem], sets: Mapping[str, Sequence[Problem]]) -> str:
    encode = json.JSONEncoder(sort_keys=True, default=stable_text).encode
    digest = hashlib.sha256()
    for name, problems in [(None, train), *sorted(sets.items(), key=lambda named: named[0])]:
        digest.update(encode([name, len(problems)]).encode())
        for problem in problems:
            digest.update(encode([problem.prompt, problem.answer, problem.tools, problem.columns]).encode())
    return digest.hexdigest()
