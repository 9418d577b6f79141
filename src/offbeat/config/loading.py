"""From YAML files and `key=value` words to a `Config`, and back to plain data."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from offbeat.config.fields import Section, shown, suggest, walk
from offbeat.config.schema import FROM_PYTHON, Config
from offbeat.errors import InputError

FORMAT_VERSION = 1
RECIPES = Path(__file__).parent.parent / "recipes"

# Their values are taken as typed, since YAML would read `{question} Be brief: yes` as a broken mapping.
_TEXT_KEYS = {key for key, field in walk(Config) if field.type == str | None}
# A new value for one of these replaces the old one: half of one source and half of another is no source.
_REPLACED = ("data.train", "reward")


class _Loader(yaml.SafeLoader):
    """YAML 1.1, except that `1e-6` is a number and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"the key {key.value} comes twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def _parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = (
            f" line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        )
        raise InputError(f"{where}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid YAML in UTF-8: {str(error).splitlines()[0]}.") from None


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        content = _parse_yaml(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold `key: value` lines, but holds {shown(content)}.")
    return content or {}


def read_config(source: str | os.PathLike[str]) -> dict[str, Any]:
    """A YAML file, or failing that the recipe of that name."""
    recipes = {file.stem: file for file in sorted(RECIPES.glob("*.yaml"))}
    if not Path(source).is_file() and str(source) in recipes:
        return read_yaml(recipes[str(source)])
    if not Path(source).exists() and re.fullmatch(r"[\w-]+", str(source)):
        raise InputError(f"There is no file or recipe called {source}. {suggest(source, recipes)}")
    return read_yaml(source)


def parse_overrides(words: Iterable[str]) -> list[dict[str, Any]]:
    """`["optim.lr=1e-5"]` gives `[{"optim.lr": 1e-05}]`, ready for `merge`."""
    overrides = []
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise InputError(f"{shown(word)} should look like key=value, such as optim.lr=1e-5.")
        literal = (
            key in _TEXT_KEYS and text not in ("", "null", "~") and not re.fullmatch(r"(['\"]).*\1", text)
        )
        overrides.append({key: text if literal else _parse_yaml(text, f"The value of {key}")})
    # Naming a preset resets its fields, but not those set beside it on the same command line.
    return sorted(overrides, key=lambda override: override.keys().isdisjoint({"algorithm", "algorithm.name"}))


def merge(base: Mapping[str, Any], *overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides in order. Keys may be dotted, mappings merge, and naming a preset resets its fields."""
    merged: dict[str, Any] = {}
    for override in (base, *overrides):
        nested: dict[str, Any] = {}
        for dotted, value in override.items():
            first, *rest = str(dotted).split(".")
            for part in reversed(rest):
                value = {part: value}
            if first == "algorithm" and isinstance(value, str):
                value = {"name": value}
            nested[first] = _merged(nested.get(first), value, None)
        if isinstance(nested.get("algorithm"), Mapping) and "name" in nested["algorithm"]:
            merged.pop("algorithm", None)
        merged = _merged(merged, nested, "")
    return merged


def _merged(old: Any, new: Any, key: str | None) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    if (key in _REPLACED and new.keys() & {"path", "fn"}) or (key == "data.eval" and not new):
        return new
    return dict(old) | {
        name: _merged(old.get(name), value, None if key is None else f"{key}.{name}".lstrip("."))
        for name, value in new.items()
    }


def load_config(
    source: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None, *overrides: Mapping[str, Any]
) -> Config:
    """Build a config from a file, a mapping or another config, and overrides on top."""
    if isinstance(source, Config):
        base = to_plain(source, keep_functions=True)
    else:
        base = dict(source) if isinstance(source, Mapping) else read_config(source) if source else {}
    merged = merge(base, *overrides)
    if (version := merged.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"The config has format_version {version}, which needs a newer offbeat.")
    return Config.parse(merged)


def to_plain(value: Any, keep_functions: bool = False) -> Any:
    """A config as dicts and lists, with every default written out."""
    if isinstance(value, Section):
        fields = dataclasses.fields(value)
        return {field.name: to_plain(getattr(value, field.name), keep_functions) for field in fields}
    if isinstance(value, tuple):
        return [to_plain(item, keep_functions) for item in value]
    if callable(value) and not keep_functions:
        return FROM_PYTHON + getattr(value, "__name__", type(value).__name__)
    return value


def flatten(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"optim": {"lr": 0.1}}` gives `{"optim.lr": 0.1}`."""
    flat: dict[str, Any] = {}
    for name, value in mapping.items():
        flat |= (
            flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
        )
    return flat
