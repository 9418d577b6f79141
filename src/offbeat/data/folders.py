"""This module chooses the files of a folder that hold a split."""

import contextlib
import itertools
import logging
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from offbeat.data.rows import open_text
from offbeat.errors import InputError

SPLIT_NAMES = {"train": ("train", "training"), "eval": ("test", "eval", "validation", "valid", "val", "dev")}
FORMATS = (".jsonl", ".ndjson", ".parquet", ".json", ".csv", ".tsv", ".xlsx")  # the most faithful first
GOLD_FOLDER = "possible_answer"  # BFCL keeps its gold calls there, in files of the same name

_METADATA = {"dataset_info.json", "dataset_infos.json", "state.json", "config.json"}


def file_format(path: Path) -> str:
    """Returns the format that a file's name gives. A .txt holds JSON, or a table such as Excel's "Unicode text"."""
    if _suffix(path) != ".txt":
        return _suffix(path)
    with contextlib.suppress(OSError, ValueError, EOFError, zlib.error), open_text(path) as file:
        if re.match(r'\s*(```\w*\s*)?(\[\s*)?\{\s*"', file.read(1000)):
            return ".json"
    return ".tsv"  # whose reader says what is wrong with the file


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def split_files(folder: Path, split_names: Sequence[str]) -> list[Path]:
    """Returns the files named for the split, or else those named for no split, or else the only split there is."""
    words = {path: _words(path.relative_to(folder)) for path in _data_files(folder)}
    if not words:
        raise InputError(f"{folder} holds no data file. These are read: {', '.join(FORMATS)}.")
    for name in split_names:
        if named := [path for path in words if name in words[path]]:
            return _one_copy(named, folder)
    splits = {name for names in SPLIT_NAMES.values() for name in names}
    if split_names[0] in splits:
        if unnamed := [path for path in words if not splits & words[path]]:
            return _one_copy(unnamed, folder)
        if len(present := splits & set().union(*words.values())) == 1:
            logging.getLogger("offbeat").warning(
                "%s has no %s file, so its %s file is read.", folder, split_names[0], *present
            )
            return _one_copy(list(words), folder)
    names = ", ".join(str(path.relative_to(folder)) for path in list(words)[:8])
    raise InputError(f"{folder} has no {split_names[0]} file. Name one of: {names}.")


def _data_files(folder: Path) -> list[Path]:
    def holds_rows(path: Path, formats: Sequence[str]) -> bool:
        parts = path.relative_to(folder).parts
        hidden = any(part.startswith((".", "~$", "__")) or part == GOLD_FOLDER for part in parts)
        return _suffix(path) in formats and not hidden and path.name not in _METADATA and path.is_file()

    # Beside other data, a .txt is a licence or a note.
    for formats, pattern in itertools.product((FORMATS, [".txt"]), ("*", "*/*", "*/*/*")):
        if files := sorted(path for path in folder.glob(pattern) if holds_rows(path, formats)):
            return files
    return []


def _words(path: Path) -> set[str]:
    return set(re.findall(r"[a-z]+", str(path).lower()))


def _one_copy(files: Sequence[Path], folder: Path) -> list[Path]:
    """Keeps one format of each file, as of train.jsonl and train.parquet, and refuses files from two subfolders."""
    parents = sorted({str(path.parent.relative_to(folder)) for path in files})
    if len(parents) > 1:
        raise InputError(f"{folder} holds several data sets ({', '.join(parents[:8])}). Name one of them.")
    copies: dict[str, Path] = {}
    for path in sorted(files, key=lambda path: FORMATS.index(file_format(path))):
        copies.setdefault(Path(path.name.removesuffix(".gz")).stem, path)
    return sorted(copies.values())
