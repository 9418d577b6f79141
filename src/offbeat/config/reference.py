"""`python -m offbeat.config.reference` prints the table of keys in docs/config.md."""

import dataclasses
import json

from offbeat.config import Config, to_plain
from offbeat.config.api import Api
from offbeat.config.fields import walk
from offbeat.config.limits import LIMITS
from offbeat.config.rewards import Judge
from offbeat.config.teacher import Teacher

_OPTIONAL = ("lora", "mel", "cluster")
_HOSTED = {"api": Api, "reward.judge": Judge, "teacher": Teacher}  # these have keys with no default


def key_table() -> str:
    defaults = to_plain(Config.parse({name: {} for name in _OPTIONAL})) | {"optim": to_plain(Config().optim)}
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in walk(Config):
        section, _, name = key.rpartition(".")
        if kind := _HOSTED.get(section):
            defaults[section] = {field.name: field.default or None for field in dataclasses.fields(kind)}
        holder = defaults["reward"][0] if section == "reward" else defaults[section] if section else defaults
        value = None if key in _OPTIONAL else "math" if key == "reward" else holder[name]
        shown = "" if isinstance(value, dict) and value else f"`{json.dumps(value).strip(chr(34))}`"
        doc = field.metadata["doc"] + (f" The limit is {LIMITS[key]:,}." if key in LIMITS else "")
        lines.append(f"| {f'`{key}`' if section else f'**`{key}`**'} | {shown} | {doc} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(key_table(), end="")
