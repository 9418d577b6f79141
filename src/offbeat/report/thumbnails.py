"""This module makes small copies of a run's pictures, which the report holds inline."""

import base64
import io
from pathlib import Path

from offbeat import pictures
from offbeat.runs.picture_files import FOLDER

SIDE = 256
PER_PROMPT = 4


def thumbnails(run: Path, paths: object) -> list[str | None]:
    """Returns a data URL for each of a line's first pictures, or None where the run's copy is lost."""
    names = [Path(str(path)).name for path in paths[:PER_PROMPT]] if isinstance(paths, list) else []
    return [_thumbnail(run / FOLDER / name) for name in names]


def _thumbnail(path: Path) -> str | None:
    try:
        image = pictures.decode(path.read_bytes())
    except (OSError, ValueError, SyntaxError):
        return None
    image.thumbnail((SIDE, SIDE))
    kind = "png" if image.getcolors(256) else "jpeg"  # a drawing stays exact, and a photo stays small
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
