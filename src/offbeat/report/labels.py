"""This module gives configs short names that say how they differ, and stores the labels that a sweep gave."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Any

from offbeat.config import Algorithm, Mel, Schedule, flatten, to_plain
from offbeat.errors import InputError
from offbeat.runs.files import write_file
from offbeat.runs.stored_config import Flat, under

MANIFEST = "sweep.json"  # in a sweep's folder: each run's labels, in the order of the grid
FORMAT_VERSION = 1


def describe(config: Flat, keys: Collection[str], given: Mapping[str, str]) -> str:
    """Names a config by its values at `keys`, such as "grpo, lr=1e-05". `given` holds a sweep's labels."""
    parts: dict[str, list[str]] = {}
    for key in keys:
        labelled = next((grid_key for grid_key in given if under(key, [grid_key])), None)
        if labelled:
            parts[labelled] = [given[labelled]]
        elif phrase := _describe_setting(config, key):
            parts.setdefault(key.partition(".")[0], []).append(phrase)
    schedule = [key for key in keys if under(key, ["schedule"])]
    if schedule and not any(under(section, ["schedule"]) for section in parts):
        on_policy = flatten(to_plain(Schedule()), "schedule.").items() <= config.items()
        parts["schedule"] = ["on-policy" if on_policy else spell_out(config, schedule)]
    ordered = sorted(parts, key=lambda section: not under(section, ["algorithm"]))
    return ", ".join(phrase for section in ordered for phrase in parts[section])


def spell_out(config: Flat, keys: Collection[str]) -> str:
    """Returns a long name that lists every key, for configs whose short names are the same."""
    values = {key.removeprefix("algorithm."): config[key] for key in keys if key in config}
    return ", ".join(
        f"no {key}" if value is None else f"{key}={text_of(value)}" for key, value in values.items()
    )


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "+".join(map(text_of, value))
    if isinstance(value, Mapping):
        return " ".join(f"{name}={text_of(item)}" for name, item in value.items())
    return json.dumps(value, default=str).removesuffix(".0")


def _describe_setting(config: Flat, key: str) -> str | None:
    """Returns the words for one setting in a config's name, or None if the setting goes without saying."""
    value = config.get(key)
    section, _, name = key.partition(".")
    if key == "algorithm.name":
        return value
    if key == "model":
        return PurePath(str(value)).name
    if key == "teacher.model" and value:  # a run is known by its own folder
        return f"teacher={PurePath(value.removesuffix('/model')).name}"
    if key in ("teacher", "teacher.base_url", "teacher.key_env") or (key, value) == ("teacher.weight", 1):
        return None
    if key in ("mel", "lora"):  # the key itself is there only when the section is off
        return None if key in config or key == config["algorithm.name"] else key
    if key not in config or value == _implied_settings(config).get(key, ...):
        return None
    if key == "schedule.offline":
        return "offline"
    if key == "reward":
        return "reward=" + "+".join(PurePath(reward["fn"]).name for reward in config[key])
    shown = PurePath(value).name if section == "data" and isinstance(value, str) else text_of(value)
    short = name if section in ("algorithm", "schedule", "optim", "rollout") else key
    return f"{short}={shown if len(shown) <= 40 else shown[:39] + '…'}"


def _implied_settings(config: Flat) -> Flat:
    """Returns the settings that a name can omit: the preset's own, and the defaults of the schedule and MEL."""
    sections = {"algorithm": Algorithm.parse(config["algorithm.name"]), "schedule": Schedule(), "mel": Mel()}
    return flatten({name: to_plain(section) for name, section in sections.items()})


def read_manifest(folder: Path) -> dict[str, dict[str, str]]:
    """Returns the labels that a sweep file gave each run, by the run's folder name and then by grid key."""
    file = folder / MANIFEST
    if not file.is_file():
        return {}
    try:
        manifest = json.loads(file.read_bytes())
        if (version := manifest["format_version"]) == FORMAT_VERSION:
            return {name: dict(labels) for name, labels in manifest["runs"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{file} is damaged. Delete it; `offbeat sweep` writes it again.") from None
    raise InputError(f"{file} has format_version {version}, which needs a newer offbeat.")


def write_manifest(folder: Path, labels: Mapping[str, Mapping[str, str]]) -> None:
    """Writes each run's labels to sweep.json. Runs that have left the grid keep theirs, after the others."""
    earlier = {name: given for name, given in read_manifest(folder).items() if name not in labels}
    manifest = {"format_version": FORMAT_VERSION, "runs": {**labels, **earlier}}
    write_file(folder / MANIFEST, json.dumps(manifest, indent=1), durable=False)
