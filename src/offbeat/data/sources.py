"""This module finds the file, folder or hub set that a source names, and hands it to its reader."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from offbeat import pictures
from offbeat.config import Source
from offbeat.config.sources import is_built_in_task, undecoded, without_padding
from offbeat.data.folders import FORMATS, GOLD_FOLDER, SPLIT_NAMES, file_format, split_files
from offbeat.data.json_rows import json_line, read_json
from offbeat.data.picture_cells import with_pictures
from offbeat.data.rows import Rows, check_limits
from offbeat.data.tables import read_csv, read_parquet, read_xlsx
from offbeat.errors import InputError
from offbeat.formats.upgrades import reading_as_released
from offbeat.samples import Picture
from offbeat.tasks import TASKS, lookup_rows


def read_rows(source: Source, role: str = "train", find_pictures: bool = False) -> Rows:
    """Yields each row with its origin. `role`, "train" or "eval", picks the split where a source has several."""
    for rows, folder in _readers(source, role):
        for origin, row in rows:
            yield origin, with_pictures(row, origin, folder) if find_pictures else row


def _readers(source: Source, role: str) -> list[tuple[Rows, Path]]:
    """Returns the rows of each of a source's files, with the folder in which their paths start."""
    if isinstance(source, list):
        return [(_read_memory(source), Path())]
    assert not callable(source)  # data/generated.py has drawn its rows
    spec = {"path": source} if isinstance(source, str) else source
    split_names = (spec["split"],) if "split" in spec else SPLIT_NAMES[role]
    path = Path(spec["path"]).expanduser()
    if is_built_in_task(spec["path"]):
        split = "train" if split_names[0] == "train" else "eval"
        if spec["path"] == "lookup" and spec.get("name") == "bare":
            return [(lookup_rows(split, worked_example=False), Path())]
        return [(TASKS[spec["path"]](split), Path())]
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return [(_read_datasets(spec, split_names, on_disk=True), path)]
    if path.is_dir():
        files = split_files(path / spec.get("name", ""), split_names)
        return [(_read_file(file, split_names), file.parent) for file in files]
    if path.exists():
        return [(_read_file(path, split_names), path.parent)]
    if _could_be_hub_id(spec):
        return [(_read_datasets(spec, split_names, on_disk=False), Path())]
    raise _not_found(path)


def write_rows(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    """Writes rows from memory as JSON lines, and copies their pictures into a folder beside them."""

    def copied(picture: Picture) -> dict[str, str]:
        file = path.parent / "pictures" / picture.file_name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(pictures.bytes_of(picture))
        return {"path": f"pictures/{file.name}", "as_written": picture.name}

    lines = [json_line(row, origin, copied) + "\n" for origin, row in _numbered(rows)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines), encoding="utf-8", newline="\n")


def _read_memory(rows: Iterable[Mapping[str, Any]]) -> Rows:
    """Passes rows through JSON, so that a resumed run, which reads the copy in its folder, sees the same values."""
    held: list[Picture] = []

    def hold(picture: Picture) -> dict[str, int]:
        held.append(picture)
        return {"offbeat_picture": len(held) - 1}

    def restore(found: dict[str, Any]) -> Any:
        return held[found["offbeat_picture"]] if "offbeat_picture" in found else found

    for origin, row in _numbered(rows):
        yield origin, json.loads(json_line(row, origin, hold), object_hook=restore)


def _numbered(rows: Iterable[Mapping[str, Any]]) -> Rows:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", with_pictures(dict(row), f"row {number}", Path())


def _read_file(path: Path, split_names: Sequence[str]) -> Rows:
    kind = file_format(path)
    if kind not in FORMATS:
        raise InputError(f"{path} is in no format that can be read. Save it as one of: {', '.join(FORMATS)}.")
    try:
        if kind == ".xlsx":
            yield from read_xlsx(path, split_names)
        elif kind == ".parquet":
            yield from read_parquet(path)
        elif kind in (".csv", ".tsv"):
            yield from read_csv(path)
        elif (golds := path.parent / GOLD_FOLDER / path.name).is_file():
            yield from _join_by_id(read_json(path), _read_file(golds, split_names))
        else:
            yield from read_json(path)
    except (InputError, MemoryError):
        raise
    except UnicodeError as error:
        raise InputError(
            f"{path} is not UTF-8 or UTF-16 text ({getattr(error, 'reason', error)}). Save it as UTF-8."
        ) from None
    except Exception as error:  # gzip, zip, XML and Arrow each have their own family of errors
        cause = getattr(error, "strerror", None) or f"{_first_line(error)}. It may be damaged or misnamed"
        raise InputError(f"Cannot read {path} as {kind}: {cause}.") from error


def _join_by_id(rows: Rows, golds: Rows) -> Rows:
    by_id = {str(gold["id"]): gold for _, gold in golds if "id" in gold}
    return ((origin, by_id.get(str(row.get("id")), {}) | row) for origin, row in rows)


def _could_be_hub_id(spec: Mapping[str, str]) -> bool:
    path = Path(spec["path"])
    if file_format(path) in FORMATS:
        return False
    if "/" not in spec["path"]:
        return len(spec) > 1
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", spec["path"])) and not path.parent.is_dir()


def _not_found(path: Path) -> InputError:
    neighbours = [str(file) for file in path.parent.glob("*")]
    nearest = difflib.get_close_matches(str(path), [*TASKS, *neighbours], n=1, cutoff=0.8)
    if nearest:
        return InputError(f"{path} does not exist. Did you mean {nearest[0]}?")
    return InputError(f"{path} does not exist. Give a file, a folder, a hub id as owner/name, or arithmetic.")


def _read_datasets(spec: Mapping[str, str], split_names: Sequence[str], on_disk: bool) -> Rows:
    import datasets

    name = spec["path"]
    try:
        if on_disk:
            loaded = datasets.load_from_disk(str(Path(name).expanduser()))
        else:
            loaded = datasets.load_dataset(name, spec.get("name"), split=spec.get("split"))
    except Exception as error:  # from the hub's client, the network or Arrow
        raise InputError(
            f"{name} cannot be loaded as a {'saved' if on_disk else 'hub'} data set: {_first_line(error)}. "
            "Check the path, or give {path, name, split}."
        ) from error
    if isinstance(loaded, Mapping):
        split = next((split for split in split_names if split in loaded), None)
        if split is None:
            raise InputError(
                f"{name} has no {split_names[0]} split, only {', '.join(loaded)}. "
                f"Write {{path: {name}, split: {next(iter(loaded))}}}, or set data.holdout."
            )
        name, loaded = f"{name} {split}", loaded[split]
    for number, row in enumerate(undecoded(loaded.with_format(None)), 1):
        check_limits(row, f"{name} row {number}")
        yield f"{name} row {number}", row if reading_as_released.get() else without_padding(row)


def _first_line(error: Exception) -> str:
    return " ".join(str(error).strip().splitlines()[:2]).rstrip(".")[:300] or type(error).__name__
