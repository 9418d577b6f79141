"""This module expands a sweep file into a list of runs, each with a valid config and a folder."""

import hashlib
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from offbeat.config import Config, flatten, load_config, merge, read_config, read_yaml
from offbeat.config.fields import convert, shown, suggest
from offbeat.config.limits import MAX_RUNS, refuse_over
from offbeat.errors import InputError
from offbeat.report.labels import text_of
from offbeat.runs.stored_config import differing, flat_settings, under

log = logging.getLogger("offbeat")

_KEYS = ("base", "grid", "seeds", "output", "keep_weights", "format_version")
_PER_RUN = {"seed": "seeds: [0, 1, 2]", "output": "the sweep's own output"}


@dataclass(frozen=True)
class Choice:
    """A choice is one value of one grid key."""

    key: str
    value: Any
    label: str | None


@dataclass(frozen=True)
class Job:
    folder: Path
    config: Config
    labels: dict[str, str]  # by grid key


@dataclass(frozen=True)
class Sweep:
    output: Path
    jobs: list[Job]
    keep_weights: bool


def load_sweep(path: str | os.PathLike[str], overrides: Sequence[Mapping[str, Any]] = ()) -> Sweep:
    """Reads a sweep file. An override of one of its own keys replaces that key, and any other applies to every run."""
    path = Path(path)
    content, for_every_run = dict(read_yaml(path)), []
    for key, value in (item for override in overrides for item in override.items()):
        if key in _KEYS:
            content[key] = value
        elif key.startswith("grid."):
            content["grid"] = _mapping(content.get("grid"), "grid") | {key.removeprefix("grid."): value}
        else:
            for_every_run.append({key.removeprefix("base."): value})
    try:
        return _expand(content, for_every_run, path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _expand(content: dict[str, Any], overrides: list[dict[str, Any]], path: Path) -> Sweep:
    for key in content:
        if key not in _KEYS:
            raise InputError(f"Unknown key {key}; a run's settings go under base. {suggest(key, _KEYS)}")
    if content.get("format_version", 1) != 1:
        raise InputError(f"format_version {content['format_version']} needs a newer offbeat.")
    if isinstance(base := content.get("base"), str):
        base = read_config(path.parent / base if (path.parent / base).is_file() else base)
    else:
        base = _mapping(base, "base")
    axes = [_axis(str(key), values) for key, values in _mapping(content.get("grid"), "grid").items()]
    seeds = _seeds(content.get("seeds", [base.get("seed", 0)]))
    refuse_over(MAX_RUNS, math.prod(map(len, axes)) * len(seeds), "The number of runs")
    _check_clashes(base, axes, overrides)
    output = Path(convert(content.get("output") or f"runs/{path.stem}", str, "output")).expanduser()
    points = list(itertools.product(*axes))
    # Seeds go round last, so that a sweep which is stopped early has every setting once.
    jobs = [_job(base, point, overrides, seed, output) for seed in seeds for point in points]
    _check_distinct(jobs[: len(points)])
    return Sweep(output, jobs, convert(content.get("keep_weights", True), bool, "keep_weights"))


def _mapping(value: Any, key: str) -> dict[str, Any]:
    return convert({} if value is None else value, dict[str, Any], key)


def _seeds(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list):  # three seeds, or seed 3?
        raise InputError(f"seeds is {shown(value)}, but must be a list, such as [0, 1, 2].")
    seeds = convert(value, tuple[int, ...], "seeds")
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds is {shown(value)}, but must list different seeds, such as [0, 1, 2].")
    return seeds


def _axis(key: str, values: Any) -> list[Choice]:
    if key in _PER_RUN:
        raise InputError(f"grid cannot hold {key}. Use {_PER_RUN[key]}.")
    if not isinstance(values, list) or not values:
        raise InputError(
            f"grid.{key} is {shown(values)}, but must be a list of values. "
            "Grid keys are dotted, as in `optim.lr: [1e-6, 1e-5]`."
        )
    return [_choice(key, value) for value in values]


def _choice(key: str, value: Any) -> Choice:
    """Parses a grid value. `{label: wide, eps_high: 2}` labels a mapping, and `{label: a, value: x}` any value."""
    if not (isinstance(value, Mapping) and "label" in value):
        return Choice(key, value, None)
    rest = dict(value)
    label = convert(rest.pop("label"), str, f"A label in grid.{key}")
    return Choice(key, rest["value"] if set(rest) == {"value"} else rest, label)


def _check_clashes(base: dict[str, Any], axes: list[list[Choice]], overrides: list[dict[str, Any]]) -> None:
    """Refuses overrides that clash with the grid or the seeds, and warns if a preset resets a base setting."""
    overridden = flatten(merge({}, *overrides))
    if "seed" in overridden:
        raise InputError("A sweep has seeds, not a seed. Write seeds=[0,1,2].")
    names_presets = False
    for choice in itertools.chain(*axes):
        keys = flatten(merge({choice.key: choice.value}))
        names_presets |= "algorithm.name" in keys
        for key in overridden:
            if under(key, keys) or any(under(other, [key]) for other in keys):
                raise InputError(f"{key} is set by the grid. Change it there: grid.{choice.key}=[...].")
    reset = [key for key in flatten(merge(base)) if under(key, ["algorithm"]) and key != "algorithm.name"]
    if names_presets and reset:
        log.warning(
            "The grid names presets, which resets base's %s. To keep it, put it in the grid.", reset[0]
        )


def _job(
    base: dict[str, Any], point: Sequence[Choice], overrides: list[dict[str, Any]], seed: int, output: Path
) -> Job:
    folder = output / "_".join([*map(_slug, point), f"seed{seed}"])
    values = {choice.key: choice.value for choice in point}
    try:
        config = load_config(base, values, *overrides, {"seed": seed, "output": str(folder)})
    except InputError as error:
        raise InputError(f"in the run {folder.name}: {error}") from None
    return Job(folder, config, {choice.key: choice.label for choice in point if choice.label})


def _slug(choice: Choice) -> str:
    """Returns a value's part of a folder name. It depends on no other value, so that a grid can grow."""
    value, name = choice.value, choice.key.rpartition(".")[2]
    if choice.label:
        text = choice.label
    elif isinstance(value, Mapping) and value:
        text = " ".join(
            text_of(item) if key == "name" else f"{key} {text_of(item)}" for key, item in value.items()
        )
    elif choice.key in ("algorithm", "algorithm.name", "model"):
        text = PurePath(text_of(value)).name
    else:
        text = f"{name} {text_of(value)}"
    slug = re.sub(r"[^\w.+]+", "-", text).strip("-.")
    if 0 < len(slug.encode()) <= 60:
        return slug
    return f"{slug.encode()[:50].decode(errors='ignore')}{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _check_distinct(jobs: list[Job]) -> None:
    by_settings: dict[str, Job] = {}
    by_folder: dict[str, Job] = {}
    for job in jobs:
        settings = flat_settings(job.config)
        if (
            first := by_settings.setdefault(json.dumps(settings, sort_keys=True, default=repr), job)
        ) is not job:
            raise InputError(f"{first.folder.name} and {job.folder.name} are the same run. Remove one.")
        if (first := by_folder.setdefault(job.folder.name.casefold(), job)) is not job:
            key = differing([flat_settings(first.config), settings])[0]
            raise InputError(
                f"Two values of {key} would share the folder {first.folder.name}. "
                "Give them different labels: {label: small, value: ...}."
            )
