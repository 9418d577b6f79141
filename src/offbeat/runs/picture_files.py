"""Keeps one copy of each picture beside the files that show it, so that they need nothing else."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from offbeat import pictures
from offbeat.runs.files import write_file
from offbeat.samples import Picture

FOLDER = "pictures"


def store(picture: Picture, folder: Path) -> Path:
    path = folder / picture.file_name
    if not path.exists():
        write_file(path, pictures.bytes_of(picture))
    return path


def with_paths(rows: Iterable[dict[str, Any]], file: Path, folder: Path) -> Iterator[dict[str, Any]]:
    """Store the rows' pictures in `folder`, and put in their place their paths as seen from `file`."""

    def stored(picture: Picture) -> str:
        return Path(os.path.relpath(store(picture, folder), file.parent)).as_posix()

    return (
        row | {key: list(map(stored, row[key])) for key in ("images", "tool_images") if key in row}
        for row in rows
    )
