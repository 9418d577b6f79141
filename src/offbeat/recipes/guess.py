"""This is the game of the `guess` recipe: GEM's GuessTheNumber, from 1 to 10 in four turns."""

import logging
from typing import Any

try:
    import gem
except ImportError as error:
    raise ImportError(f"{error}. Run: pip install 'offbeat[gem]'") from None

logging.getLogger().setLevel(logging.WARNING)  # GEM lowers it, and every request to the hub would be printed


def make() -> Any:
    return gem.make("game:GuessTheNumber-v0-easy")
