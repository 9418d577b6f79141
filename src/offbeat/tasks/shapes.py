"""The built-in task `shapes` draws shapes in three of four colours, and asks for the colour that is missing."""

import random
from collections.abc import Iterator
from typing import Any

from offbeat.seeds import derive_seed

_PROBLEMS = {"train": 96, "eval": 100}
_COLOURS = {"red": "#e02020", "green": "#20a030", "blue": "#2040e0", "yellow": "#f0d000"}
_QUESTION = "Which color is missing: red, green, blue or yellow? Answer with one word."


def shapes_rows(role: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for index in range(_PROBLEMS[role]):
        missing = list(_COLOURS)[index % len(_COLOURS)]  # in turn, so that any fixed answer scores a quarter
        image = _draw(missing, random.Random(derive_seed("shapes", role, index)))
        yield f"shapes {role} problem {index + 1}", {"image": image, "prompt": _QUESTION, "answer": missing}


def _draw(missing: str, draws: random.Random) -> Any:
    """Draws a circle or a square in each of the other colours, each somewhere in a quarter of its own."""
    from PIL import Image, ImageDraw

    pen = ImageDraw.Draw(image := Image.new("RGB", (128, 128), "white"))
    colours = [code for name, code in _COLOURS.items() if name != missing]
    for quarter, colour in zip(draws.sample(range(4), 3), colours, strict=True):
        radius = draws.randint(18, 26)
        x, y = (32 + 64 * side + draws.randint(radius - 30, 30 - radius) for side in divmod(quarter, 2))
        draws.choice((pen.ellipse, pen.rectangle))((x - radius, y - radius, x + radius, y + radius), colour)
    return image
