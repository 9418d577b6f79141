"""A config as a run folder keeps it: complete, and meaning the same from any working folder."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offbeat.config import Config, to_plain
from offbeat.config.loading import dump_config
from offbeat.config.plugins import split_plugin
from offbeat.runs.files import replacing

OWN_FUNCTIONS = ("advantage", "mask", "weight")


def absolute(value: Any) -> Any:
    if plugin := split_plugin(value):
        return f"{plugin[0].resolve()}:{plugin[1]}"
    if isinstance(value, str) and value != "arithmetic" and Path(value).expanduser().exists():
        return str(Path(value).expanduser().resolve())
    if isinstance(value, dict):
        return value | {"path": absolute(value["path"])}
    return value


def rows_in_memory(config: Config) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Each list of rows in the config, with the file in the run folder that takes its place."""
    sources = {"train": config.data.train} | {f"eval-{name}": rows for name, rows in config.data.eval.items()}
    return ((f"data/{name}.jsonl", rows) for name, rows in sources.items() if isinstance(rows, list))


def stored_form(config: Config) -> dict[str, Any]:
    plain, output = to_plain(config), Path(config.output or ".").expanduser().resolve()
    copies = {id(rows): str(output / file) for file, rows in rows_in_memory(config)}
    data = plain["data"]
    data["train"] = copies.get(id(data["train"])) or absolute(data["train"])
    data["eval"] = {name: copies.get(id(source)) or absolute(source) for name, source in data["eval"].items()}
    paths = [(plain, "model"), (data, "rollouts")]
    paths += [(plain["mel"], key) for key in ("prompts", "analyst") if config.mel]
    functions = [(reward, "fn") for reward in plain["reward"]] + [
        (plain["algorithm"], k) for k in OWN_FUNCTIONS
    ]
    for section, key in paths + [(section, key) for section, key in functions if split_plugin(section[key])]:
        section[key] = absolute(section[key])
    return plain | {"output": str(output)}


def write_config(config: Config, folder: Path) -> None:
    text = dump_config(config, stored_form(config))
    with replacing(folder / "config.yaml") as partial:
        partial.write_text(text, encoding="utf-8")


def method_files(config: Config) -> dict[str, Path]:
    """The user's own files that define the method, by the key that names each."""
    plugins = {f"algorithm.{key}": split_plugin(getattr(config.algorithm, key)) for key in OWN_FUNCTIONS}
    files = {key: plugin[0] for key, plugin in plugins.items() if plugin}
    if config.mel and config.mel.prompts:
        files["mel.prompts"] = Path(config.mel.prompts).expanduser()
    return files


def copy_method_files(config: Config, folder: Path) -> None:
    """For the record. Reward files are not copied, since they often hold a key to some service."""
    for index, file in enumerate(sorted(set(method_files(config).values()))):
        target = folder / "method" / file.name
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target.with_stem(f"{file.stem}-{index}") if target.exists() else target)
