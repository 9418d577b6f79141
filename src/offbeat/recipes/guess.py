"""This is the game of the `guess` recipe: GEM's GuessTheNumber, from 1 to 10 in four turns."""

from typing import Any

try:
    import gem
except ImportError as error:
    raise ImportError(f"{error}. Run: pip install 'offbeat[gem]'") from None


def make() -> Any:
    return gem.make("game:GuessTheNumber-v0-easy")
