"""This module hashes the user's own code, so that runs from before and after an edit can be told apart."""

import ast
import contextlib
import functools
import hashlib
import inspect
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from offbeat.config import Config, flatten, to_plain
from offbeat.config.plugins import FROM_PYTHON, split_plugin
from offbeat.config.tools import function_of
from offbeat.runs.files import sha256
from offbeat.runs.run import read_record

log = logging.getLogger("offbeat")


def code_hashes(config: Config) -> dict[str, str]:
    """Returns a hash for each file and object of code that a config names, by its name. No code is run.

    A file brings in the neighbours that it imports, so `game.py` may give `rules.py` and `maps/small.py` too.
    """
    found: dict[str, set[str]] = {}
    for value in _values(to_plain(config, keep_functions=True)):
        for name, digest in _hashes_of(value):
            found.setdefault(name, set()).add(digest)
    # Files in different folders may share a name.
    return {name: one_hash(sorted(digests)) for name, digests in sorted(found.items())}


def code_history(history: list[dict[str, Any]], hashes: dict[str, str], step: int) -> list[dict[str, Any]]:
    """Returns a run's history of code, updated so that `hashes` hold from `step` on."""
    if history and (new := [name for name in hashes if hashes[name] not in history[-1]["sha256"].values()]):
        log.warning("%s is not the code on record. run.json notes that it holds from step %d.", new[0], step)
    return holding_from(step, history, "sha256", hashes)


def holding_from(step: int, history: list[dict[str, Any]], key: str, value: Any) -> list[dict[str, Any]]:
    """Returns a history in which `key` has `value` from `step` on. It gains an entry only if that is a change."""
    # The steps after a checkpoint are done again, so what held for them no longer does.
    kept = [entry for entry in history if entry["from_step"] < step]
    return kept if kept and kept[-1][key] == value else [*kept, {"from_step": step, key: value}]


def code_versions(folder: Path) -> dict[str, list[str]]:
    """Returns the hashes that each piece of the user's code has had in a run, in order. Older runs record none."""
    versions: dict[str, list[str]] = {}
    for entry in read_record(folder).get("code", []):
        for name, digest in entry["sha256"].items():
            if versions.setdefault(name, [])[-1:] != [digest]:
                versions[name].append(digest)
    return versions


def one_hash(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256(repr(digests).encode()).hexdigest()


def _values(settings: dict[str, Any]) -> Iterator[Any]:
    for key, value in flatten(settings).items():
        if not isinstance(value, list):
            yield value
        elif key == "tools":
            yield from map(function_of, value)
        elif key.endswith("reward"):  # other lists may be rows of data
            yield from (reward["fn"] for reward in value if isinstance(reward, dict) and "fn" in reward)


def _hashes_of(value: Any) -> Iterator[tuple[str, str]]:
    if plugin := split_plugin(value):
        yield from _file_hashes(plugin[0].resolve())
    elif isinstance(value, functools.partial):
        yield from _hashes_of(value.func)
    elif callable(value):
        code = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
        # A script or a notebook also holds the settings, such as the seed, so there only the definition counts.
        module = inspect.getmodule(code)
        file = getattr(module, "__file__", None) or ""
        if module and file.endswith(".py") and module.__name__ != "__main__":
            if not module.__name__.startswith("offbeat."):
                yield from _file_hashes(Path(file))
        elif digest := source_hash(code):
            yield FROM_PYTHON + code.__name__, digest


def source_hash(code: Any) -> str | None:
    """Returns the hash of a function's or a class's definition, or None where Python cannot find it."""
    with contextlib.suppress(OSError, TypeError):
        if code.__name__ != "<lambda>":  # whose source is the whole line that it stands in
            return hashlib.sha256(inspect.getsource(code).strip().encode()).hexdigest()
    if inspect.isclass(code):  # a notebook keeps the source of functions only
        methods = [source_hash(one) or "" for one in vars(code).values() if inspect.isfunction(one)]
        return one_hash(methods) if any(methods) else None
    return None


def _file_hashes(first: Path) -> Iterator[tuple[str, str]]:
    root, waiting, seen = first.parent, [first], set[Path]()
    while waiting:
        if (file := waiting.pop()) not in seen and file.is_file():
            seen.add(file)
            yield file.relative_to(root).as_posix(), sha256(file)
            waiting += [one for one in _imported_files(file, root) if one.is_relative_to(root)]


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    """Yields every file that the imports in `file` could mean, if `root` is where they are looked for."""
    with contextlib.suppress(SyntaxError, ValueError, IndexError):  # importing the file reports these
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
                for alias in node.names:
                    parts = filter(None, f"{module}.{alias.name}".split("."))
                    yield from _files_along(file.parents[level - 1] if level else root, parts)


def _files_along(folder: Path, parts: Iterable[str]) -> Iterator[Path]:
    for part in parts:
        yield folder / f"{part}.py"
        yield (folder := folder / part) / "__init__.py"
