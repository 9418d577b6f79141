"""This game has four rooms in a row, and pays a quarter for leaving each. A room's colour tells which door opens.

`python doors.py FOLDER` writes the prompts. There are only 24 mazes, so an evaluation plays all that training does.
"""

import itertools
import json
import re
import sys
from pathlib import Path
from typing import Any

OPENS = {"red": "left", "blue": "right", "green": "right", "white": "left"}
MAZES = list(itertools.permutations(OPENS))


def view(colour: str) -> str:
    return f"Room: {colour}. Door?"


class Doors:
    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.rooms = list(MAZES[seed % len(MAZES)])
        return view(self.rooms[0]), {}

    def step(self, action: str) -> tuple[str | None, float, bool, bool, dict[str, Any]]:
        opened = re.findall("left|right", action.lower())[:1] == [OPENS[self.rooms[0]]]
        self.rooms = self.rooms[opened:]
        return view(self.rooms[0]) if self.rooms else None, opened / 4, not self.rooms, False, {}


if __name__ == "__main__":
    turns = [("system", "Answer left or right.")]
    for colour, door in (("pink", "right"), ("grey", "left"), ("black", "left"), ("gold", "right")):
        turns += [
            ("user", view(colour)),
            ("assistant", door),
        ]  # they show the form, in rooms that no maze has
    row = {"prompt": [{"role": role, "content": text} for role, text in [*turns, ("user", "New maze.")]]}
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    (folder / "mazes.jsonl").write_text(
        "".join(json.dumps(row | {"seed": n}) + "\n" for n in range(len(MAZES)))
    )
