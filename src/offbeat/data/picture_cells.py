"""This module finds the pictures in a row, in an `image` or `images` column or inside messages, and checks them."""

import base64
import contextlib
import copy
import dataclasses
import functools
import hashlib
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from offbeat import pictures
from offbeat.config.fields import shown
from offbeat.data.rows import Row, column_name, is_blank
from offbeat.errors import InputError
from offbeat.records import IMAGE_MARK, Message
from offbeat.samples import Picture

_PART_TYPES = ("image", "image_url", "input_image")
_SOURCES = ("bytes", "path", "url", "image", "image_url")  # the keys under which a dict may hold a picture
_checked: dict[str, Picture] = {}  # by digest, since a job reads its data more than once


@functools.lru_cache(maxsize=1024)
def is_picture_column(name: Any) -> bool:
    return isinstance(name, str) and column_name(name) in ("image", "images")


def is_picture_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _PART_TYPES


def with_pictures(row: Row, origin: str, folder: Path) -> Row:
    """Puts a `Picture` wherever the row names or holds one. Paths are relative to `folder`."""
    if "format_version" in row and row.get("tool_images"):  # a rollout of ours, whose tools returned pictures
        row = row | {
            "tool_images": [read_picture(cell, origin, folder) for cell in _listed(row["tool_images"]) or ()]
        }
    cells = {name: cell for name, cell in row.items() if is_picture_column(name) or _may_hold_parts(cell)}
    if not cells:
        return row
    found, read = copy.copy(row), functools.partial(read_picture, origin=origin, folder=folder)
    for name, cell in cells.items():
        if is_picture_column(name):
            items = _listed(cell)
            if own := [read(item) for item in items or [cell] if items != [] and _source(item) is not None]:
                found[name] = own if items else own[0]
        elif _has_picture_parts(messages := _listed(cell)):
            found[name] = [_with_parts_read(message, read) for message in messages or ()]
    return found


def _listed(cell: Any) -> list[Any] | None:
    """Returns the items of a list, which a CSV file must hold as JSON text, or None for any other cell."""
    if isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    if getattr(cell, "ndim", None) == 1:  # pandas gives lists as arrays
        return list(cell)
    return list(cell) if isinstance(cell, list | tuple) else None


def _may_hold_parts(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.startswith("[") and "image" in cell
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)


def _parts(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else []


def _has_picture_parts(messages: list[Any] | None) -> bool:
    return any(is_picture_part(part) for message in messages or () for part in _parts(message))


def _with_parts_read(message: Any, read: Callable[[Any], Picture]) -> Any:
    parts = [
        {"type": "image", "image": read(part)}
        if is_picture_part(part) and _source(part) is not None
        else part
        for part in _parts(message)
    ]
    return message | {"content": parts} if parts else message


def _source(cell: Any) -> Any:
    """Unwraps the dicts in which `datasets`, TRL and OpenAI hold a picture. An empty one gives None."""
    for _ in range(3):
        if isinstance(cell, Mapping) and (cell.keys() & _SOURCES or is_picture_part(cell)):
            cell = next((cell[key] for key in _SOURCES if not is_blank(cell.get(key))), None)
    return None if is_blank(cell) else cell


def read_picture(cell: Any, origin: str, folder: Path = Path()) -> Picture:
    """Reads and checks a path, a file's bytes, a PIL image or a data URL, alone or in a message's part."""
    from PIL import Image

    source = _source(cell)
    if isinstance(source, Picture):
        return source
    if not isinstance(source, str | Path | bytes | Image.Image):
        raise InputError(
            f"{origin} holds {shown(source)} where a picture should be. Give a path, a PIL image or a file's "
            "bytes. If the column is not for pictures, rename it."
        )
    name = str(cell) if isinstance(cell, str | Path) else ""
    if isinstance(source, str | Path) and not str(source).startswith("data:"):
        path, data = _read_file(str(source), origin, folder)
        with _explaining(origin, f"the picture {path}"):
            # A run's copy of rows from Python keeps the path that the user wrote.
            name = cell.get("as_written", "") if isinstance(cell, Mapping) else name
            return dataclasses.replace(_check(data), path=str(path), name=name)
    with _explaining(origin, "its picture"):
        data = _as_bytes(source)
        return dataclasses.replace(_check(data), data=data)


def _read_file(name: str, origin: str, folder: Path) -> tuple[Path, bytes]:
    if re.match(r"https?://", name):
        raise InputError(
            f"{origin} gives its picture as the address {shown(name)}, and offbeat fetches none. "
            "Download it, and give its path."
        )
    path = folder / (unquote(name.removeprefix("file://")) if name.startswith("file://") else name)
    try:
        path = (Path(name).expanduser() if name.startswith("~/") else path).resolve()
        if path.is_file():
            return path, path.read_bytes()
        cause = "is no file" if path.exists() else "does not exist"
    except (OSError, ValueError) as error:
        cause = f"cannot be read ({getattr(error, 'strerror', None) or error})"
    raise InputError(
        f"{origin}: the picture {shown(name)} {cause}. Paths are relative to {folder.resolve()}. "
        "Fix the path, or rename the column if it is not for pictures."
    )


def _as_bytes(source: Any) -> bytes:
    if isinstance(source, str):
        return base64.b64decode(source.partition(",")[2])
    if isinstance(source, bytes):
        return source
    storable = source if source.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else source.convert("RGB")
    storable.save(file := io.BytesIO(), "PNG", compress_level=1, exif=source.getexif())
    return file.getvalue()


def _check(data: bytes) -> Picture:
    """Decodes the whole picture, since a file that was cut short still has a good header."""
    from PIL import Image

    digest = hashlib.sha256(data).hexdigest()
    if digest not in _checked:
        kind = Image.open(io.BytesIO(data), formats=pictures.FORMATS).format
        _checked[digest] = Picture(digest, pictures.decode(data).size, str(kind).lower())
    return _checked[digest]


@contextlib.contextmanager
def _explaining(origin: str, what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        unknown = type(error).__name__ == "UnidentifiedImageError"
        cause = f"it is none of {', '.join(pictures.FORMATS)}" if unknown else str(error).rstrip(".")
        raise InputError(f"{origin}: {what} is broken: {cause}. Replace it, or remove the row.") from None


def pictures_of(
    row: Row, prompt: str | list[Message], prompt_cells: Iterable[Any], origin: str
) -> tuple[Picture, ...]:
    """Lists the pictures that a prompt shows, in order. Image parts that hold none take the column's in turn."""
    columns = [
        cell if isinstance(cell, list) else [cell] for name, cell in row.items() if is_picture_column(name)
    ]
    if len(columns) > 1 and columns[0] == columns[1]:
        del columns[0]
    given = [item for column in columns for item in column if isinstance(item, Picture)]
    messages = (message for cell in prompt_cells if isinstance(cell, list) for message in cell)
    parts = [part.get("image") for message in messages for part in _parts(message) if is_picture_part(part)]
    if not (given or parts):
        return ()
    inline = [part for part in parts if isinstance(part, Picture)]
    spare = iter([] if given == inline else given)
    placed = [part if isinstance(part, Picture) else next(spare, None) for part in parts]
    found = tuple(picture for picture in (*placed, *spare) if picture)
    if (marks := count_marks(prompt)) not in (0, len(found)):
        raise unmatched(origin, marks, len(found))
    return found


def count_marks(prompt: str | list[Message]) -> int:
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    return sum(text.count(IMAGE_MARK) for text in texts)


def unmatched(origin: str, marks: int, count: int) -> InputError:
    return InputError(
        f"{origin} has {count} picture{'s' * (count != 1)}, but its prompt has a place for {marks} (as image "
        f"parts or {IMAGE_MARK}). Give one picture for each place, in a column called image or images."
    )


def as_marks(cell: Any) -> Any:
    """Returns the places for a cell's pictures, for `{image}` in a template, and any other cell as it is."""
    items = cell if isinstance(cell, list) else [cell]
    return IMAGE_MARK * len(items) if items and isinstance(items[0], Picture) else cell
