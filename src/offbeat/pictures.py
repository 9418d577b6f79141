"""Reads and decodes pictures. A picture is known by the hash of its bytes, wherever they are kept."""

import dataclasses
import hashlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from offbeat.errors import RunError
from offbeat.records import Problem
from offbeat.samples import Picture, Request, TrainSample

if TYPE_CHECKING:  # a run on text never loads Pillow
    from PIL import Image

WithPictures = TypeVar("WithPictures", Request, TrainSample)
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to outside programs


def decode(data: bytes) -> "Image.Image":
    """Give a picture upright and in RGB, with white behind anything transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=FORMATS))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def bytes_of(picture: Picture) -> bytes:
    if picture.data:
        return picture.data
    try:
        data = Path(picture.path).read_bytes()
    except OSError:
        data = b""
    if hashlib.sha256(data).hexdigest() != picture.digest:
        raise RunError(f"The picture {picture.path} was changed or removed during the run. Put it back.")
    return data


def row_for_users(problem: Problem) -> dict[str, Any]:
    """Give a problem's row for the user's code. A path stays as it was written, and any other picture is opened."""

    def opened(cell: Any) -> Any:
        if isinstance(cell, Picture):
            from PIL import Image

            return cell.name or Image.open(io.BytesIO(bytes_of(cell)))
        if isinstance(cell, dict):
            return {key: opened(item) for key, item in cell.items()}
        return list(map(opened, cell)) if isinstance(cell, list) else cell

    return opened(dict(problem.columns)) if problem.images else dict(problem.columns)


def portable(items: Sequence[WithPictures]) -> list[WithPictures]:
    """Give requests or samples their pictures' bytes, for a machine that lacks the files. Each is read once."""
    distinct = {picture for item in items for picture in item.images}
    loaded = {picture: dataclasses.replace(picture, data=bytes_of(picture)) for picture in distinct}
    return [
        dataclasses.replace(item, images=tuple(loaded[one] for one in item.images)) if item.images else item
        for item in items
    ]
