"""This module stores a config in a run folder, complete and with absolute paths, and compares stored configs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from offbeat.config import Config, flatten, to_plain
from offbeat.config.loading import dump_config
from offbeat.config.plugins import map_code, split_plugin
from offbeat.config.schema import EPISODE_KEYS
from offbeat.config.sources import is_built_in_task
from offbeat.config.tools import map_files
from offbeat.runs.files import sha256, write_file

Flat = dict[str, Any]  # dotted key to value

OWN_FUNCTIONS = ("advantage", "mask", "weight")


def absolute(value: Any) -> Any:
    if plugin := split_plugin(value):
        return f"{plugin[0].resolve()}:{plugin[1]}"
    if isinstance(value, str) and not is_built_in_task(value) and Path(value).expanduser().exists():
        return str(Path(value).expanduser().resolve())
    if isinstance(value, dict):
        return value | {"path": absolute(value["path"])}
    return value


def rows_in_memory(config: Config) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yields each list of rows in the config, with the file in the run folder that takes its place."""
    sources = {"train": config.data.train} | {f"eval-{name}": rows for name, rows in config.data.eval.items()}
    sources |= {f"mix-{name}": one.source for name, one in config.data.mix.items()}
    return ((f"data/{name}.jsonl", rows) for name, rows in sources.items() if isinstance(rows, list))


def stored_form(config: Config) -> dict[str, Any]:
    plain, output = to_plain(config), Path(config.output or ".").expanduser().resolve()
    copies = {id(rows): str(output / file) for file, rows in rows_in_memory(config)}
    data = plain["data"]
    data["train"] = copies.get(id(data["train"])) or absolute(data["train"])
    data["eval"] = {name: copies.get(id(source)) or absolute(source) for name, source in data["eval"].items()}
    for one in data["mix"].values():
        one["source"] = copies.get(id(one["source"])) or absolute(one["source"])
    paths = [(plain, "model"), (data, "rollouts")]
    paths += [(plain["mel"], key) for key in ("prompts", "analyst") if config.mel]
    paths += [(plain["teacher"], "model")] * bool(config.teacher)
    functions = [(reward, "fn") for one in (plain, *data["mix"].values()) for reward in one["reward"] or ()]
    paths += [(reward, key) for reward, _ in functions for key in ("model", "database")]
    functions += [(plain["algorithm"], key) for key in OWN_FUNCTIONS]
    for section, key in paths + [(section, key) for section, key in functions if split_plugin(section[key])]:
        section[key] = absolute(section[key])
    code = {key: map_code(_absolute_code, plain[key]) for key in EPISODE_KEYS}
    return plain | code | {"output": str(output)}


def _absolute_code(entry: Any) -> Any:
    if isinstance(entry, dict) and isinstance(command := entry.get("mcp"), list):
        # Links are not followed, since a virtual environment's Python is one.
        return {"mcp": [str(Path(word).absolute()) if os.path.isfile(word) else word for word in command]}  # noqa: PTH113
    return map_files(absolute, entry)


def write_config(config: Config, folder: Path) -> None:
    write_file(folder / "config.yaml", dump_config(config, stored_form(config)))


def model_names(config: Config) -> dict[str, str]:
    """Returns each model that a run computes with, by the config key that names it."""
    names = {"model": config.model, "mel.analyst": config.mel.analyst if config.mel else None}
    names["teacher.model"] = config.teacher.model if config.teacher else None
    return {key: name for key, name in names.items() if name}


def method_files(config: Config) -> dict[str, Path]:
    """Returns the user's own files that define the method, by the config key that names each."""
    plugins = {f"algorithm.{key}": split_plugin(getattr(config.algorithm, key)) for key in OWN_FUNCTIONS}
    files = {key: plugin[0] for key, plugin in plugins.items() if plugin}
    if config.mel and config.mel.prompts:
        files["mel.prompts"] = Path(config.mel.prompts).expanduser()
    return files


def method_copies(config: Config) -> dict[str, Path]:
    """Returns each method file by the name of its copy in a run folder. A repeated name gets a number."""
    copies: dict[str, Path] = {}
    for index, file in enumerate(sorted(set(method_files(config).values()))):
        copies[f"{file.stem}-{index}{file.suffix}" if file.name in copies else file.name] = file
    return copies


def copy_method_files(config: Config, folder: Path) -> None:
    """Copies the method files into a run folder. Reward files are left out, since they often hold an API key."""
    for name, file in method_copies(config).items():
        write_file(folder / "method" / name, file.read_bytes())


def copied_method_hashes(folder: Path) -> dict[str, str]:
    """Returns the hash of each method file that a run folder keeps a copy of, by the copy's name."""
    return {file.name: sha256(file) for file in sorted(folder.glob("method/*")) if file.is_file()}


def flat_settings(config: Config) -> Flat:
    """Returns a config as dotted keys, without those that say only where and what a run saves."""
    unrelated = ("output",) if config.eval.patience else ("output", "checkpoint.best")
    return {key: value for key, value in flatten(to_plain(config)).items() if key not in unrelated}


def under(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def differing(configs: Sequence[Flat]) -> list[str]:
    """Returns the keys whose values are not the same in all the mappings."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(one.get(key, ...) != configs[0].get(key, ...) for one in configs)]
