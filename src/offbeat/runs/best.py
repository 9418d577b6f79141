"""Says which of a run's evaluations was best. `best/` records its own score, so a resume cannot lose track of it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from offbeat.config.fields import suggest
from offbeat.errors import InputError

_FILE = "best.json"


@dataclass(frozen=True)
class Best:
    key: str
    value: float
    version: int

    @classmethod
    def of(cls, run: Path) -> "Best | None":
        file = run / "best" / _FILE
        try:
            record = json.loads(file.read_bytes())
            return cls(record["key"], record["value"], record["version"])
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError):
            raise InputError(
                f"{file} is damaged. Restore it from a copy, or move {file.parent} away."
            ) from None

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps({"format_version": 1} | asdict(self)) + "\n")


def score_in(evaluation: dict[str, Any], key: str) -> float:
    if evaluation.get(key) is None:
        logged = [name for name in evaluation if name != "version"]
        raise InputError(f"checkpoint.best is {key}, which evaluations do not log. {suggest(key, logged)}")
    return evaluation[key]


def evaluations_without_gain(evals: list[dict[str, Any]], key: str) -> int:
    """Count the evaluations since the first of the highest: scores 1, 3, 3, 2 give 2."""
    scores = [row[key] for row in evals if row.get(key) is not None]
    return len(scores) - 1 - scores.index(max(scores)) if scores else 0
