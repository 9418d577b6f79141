"""This module finds runs, pools those that differ only by seed, and gives each pool a column and a colour."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from offbeat.config import Config
from offbeat.config.fields import suggest, walk
from offbeat.config.sources import is_generator
from offbeat.errors import InputError
from offbeat.report.labels import describe, read_manifest, spell_out
from offbeat.report.options import Options
from offbeat.runs import Run
from offbeat.runs.code import code_versions, one_hash
from offbeat.runs.files import sha256
from offbeat.runs.run import is_run, read_record, reward_hashes
from offbeat.runs.stored_config import Flat, copied_method_hashes, differing, flat_settings, under

log = logging.getLogger("offbeat")


class Trial:
    """A trial is a snapshot of one run, read once so that a report on a live run agrees with itself."""

    def __init__(self, run: Run) -> None:
        self.path, self.config, self.status = run.path, run.config, run.status
        self.metrics, self.evals = run.metrics, run.evals
        self.data_hash: str | None = read_record(run.path).get("data_hash")


@dataclass(frozen=True, eq=False)
class Pool:
    """A pool holds runs that differ only by seed, and the names of their column, colour and dashes."""

    trials: list[Trial]
    column: str
    colour: str
    dashes: str  # whatever differs besides the column and the colour

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.colour, self.dashes)))


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Run]:
    """Returns the runs at these paths, each a run or a folder of runs. A run named twice counts once."""
    folders: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not path.is_dir():
            raise InputError(f"{path} is not a folder. Give the output folder of a run or of a sweep.")
        found = [path]
        if not is_run(path):
            children = [path / name for name in read_manifest(path)] + sorted(path.iterdir())
            found = [child for child in children if is_run(child) and not child.name.startswith(".")]
        if not found:
            raise InputError(f"{path} holds no run. Give the output folder of a run or of a sweep.")
        folders |= {folder.resolve(): folder for folder in found}
    if not folders:
        raise InputError("There is nothing to report on. Give the output folder of a run or of a sweep.")
    return [Run(folder) for folder in folders.values()]


def pool_runs(trials: Sequence[Trial], options: Options) -> list[Pool]:
    by_key: dict[str, tuple[Flat, list[Trial]]] = {}
    for trial, config in zip(trials, _pooling_keys(trials), strict=True):
        _, seeds = by_key.setdefault(json.dumps(config, sort_keys=True, default=str), (config, []))
        if twin := next((other for other in seeds if other.config.seed == trial.config.seed), None):
            # Counting a repeat as another seed would shrink every interval.
            kept, left = sorted((twin, trial), key=lambda one: -len(one.metrics))
            seeds[seeds.index(twin)] = kept
            log.warning("Left out %s: it has the same config and seed as %s.", left.path, kept.path)
        else:
            seeds.append(trial)
    configs = [config for config, _ in by_key.values()]
    members = [seeds for _, seeds in by_key.values()]
    folders = [seeds[0].path.resolve() for seeds in members]
    given = [read_manifest(folder.parent).get(folder.name, {}) for folder in folders]
    columns, colours, dashes = (
        _unique_names(configs, keys, given) for keys in _split_keys(differing(configs), options)
    )
    if not any(colours):
        colours = [config["algorithm.name"] for config in configs]
    return [Pool(*place) for place in zip(members, columns, colours, dashes, strict=True)]


def _pooling_keys(trials: Sequence[Trial]) -> list[Flat]:
    """Returns each run's settings, plus the hash of any file that changed between runs with equal settings."""
    known = [(_settings_without_seed(trial), _file_hashes(trial)) for trial in trials]
    identities = []
    for config, own in known:
        alike = [its for other, its in known if other == config]
        edited = {key for its in alike for key in its if any(o.get(key, its[key]) != its[key] for o in alike)}
        identities.append(config | {key: own.get(key) for key in sorted(edited)})
    return identities


def _file_hashes(trial: Trial) -> Flat:
    """Returns short hashes of a run's files. The data's is skipped where the seed chose the problems."""
    data = trial.config.data
    drawn = any(map(is_generator, (*data.sources.values(), *data.eval.values())))
    hashes = {"data.content": None if drawn or (data.holdout and data.version == 1) else trial.data_hash}
    hashes |= {f"file.{name}": digest for name, digest in copied_method_hashes(trial.path).items()}
    hashes |= {f"file.{name}": one_hash(digests) for name, digests in code_versions(trial.path).items()}
    if rewards := reward_hashes(trial.path):  # all that older runs record
        hashes["file.reward"] = one_hash([digest for _, digest in rewards])
    model = read_record(trial.path).get("sha256", {}).get("model") or {}
    if weights := [digest for name, digest in model.items() if name.endswith(".safetensors")]:
        hashes["file.model"] = one_hash(weights)
    return {key: str(digest)[:8] for key, digest in hashes.items()}


def _settings_without_seed(trial: Trial) -> Flat:
    """Returns a run's config without seed and output, with a hash in place of each path to data copied into it."""
    config = flat_settings(trial.config)
    del config["seed"]
    if not trial.config.data.holdout:  # then the data's hash shows whether the version made a difference
        del config["data.version"]
    home = trial.config.output
    for key, value in config.items():
        if home and under(key, ["data"]) and isinstance(value, str) and Path(value).is_relative_to(home):
            copy = trial.path / Path(value).relative_to(home)
            config[key] = f"rows {sha256(copy)[:8]}" if copy.is_file() else value
    return config


def _split_keys(varying: list[str], options: Options) -> tuple[list[str], list[str], list[str]]:
    """Divides the config keys that vary among the figure's columns, colours and dashes."""
    _check_keys("--columns", [key for key in options.columns if key != "none"], varying)
    _check_keys("--colours", options.colours, varying)
    colours = [key for key in varying if under(key, options.colours)]
    others = [key for key in varying if key not in colours]
    columns = [key for key in others if under(key, options.columns or ("model", "schedule"))]
    if not options.columns and columns == varying:
        columns = []  # a panel for each single line would compare nothing
    rest = [key for key in others if key not in columns]
    return (columns, colours, rest) if colours else (columns, rest, [])


def _check_keys(flag: str, keys: Iterable[str], varying: list[str]) -> None:
    known = [key for key, _ in walk(Config) if key not in ("seed", "output")] + varying
    for key in keys:
        if key not in known:
            nested = [name for name in known if name.endswith(f".{key}")]
            hint = f"Did you mean {nested[0]}?" if nested else suggest(key, varying or ["model", "schedule"])
            raise InputError(f"{flag}: runs cannot be split by {key}. {hint}")


def _unique_names(configs: list[Flat], keys: list[str], given: list[dict[str, str]]) -> list[str]:
    """Returns a name for each config. Two names are the same exactly when their configs agree on `keys`."""
    values = [json.dumps([config.get(key) for key in keys], default=str) for config in configs]
    first = {value: index for index, value in reversed(list(enumerate(values)))}
    short = {value: describe(configs[index], keys, given[index]) for value, index in first.items()}
    names = dict(short)
    for value, index in first.items():
        namesakes = [configs[first[other]] for other in short if short[other] == short[value]]
        if len(namesakes) > 1:
            detail = spell_out(configs[index], [key for key in differing(namesakes) if key in keys])
            names[value] = f"{short[value]} ({detail})" if short[value] else detail
        elif keys and not short[value]:
            names[value] = spell_out(configs[index], keys) or "default"
    return [names[value] for value in values]
