"""Says which of a run's evaluations was best. `best/` records its own scores, so a resume cannot lose track of it."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from offbeat.config import Config
from offbeat.config.fields import suggest
from offbeat.errors import InputError
from offbeat.runs.files import recover, to_json, write_file

_FILE = "best.json"

Evaluation = dict[str, Any]  # a line of evals.jsonl


@dataclass(frozen=True)
class Best:
    """This is the record in `best/`: the key that chose its weights, their score, and their number of steps."""

    key: str
    value: float
    version: int
    evaluation: Evaluation = field(
        default_factory=dict
    )  # all their scores, since a resume may change the key

    @classmethod
    def of(cls, run: Path) -> "Best | None":
        recover(run / "best")
        file = run / "best" / _FILE
        try:
            record = json.loads(file.read_bytes())
            return cls(record["key"], record["value"], record["version"], record.get("evaluation", {}))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError):
            raise InputError(
                f"{file} is damaged. Restore it from a copy, or move {file.parent} away."
            ) from None

    def write(self, folder: Path) -> None:
        write_file(folder / _FILE, to_json({"format_version": 1} | asdict(self)) + "\n")

    def under(self, key: str, evals: Sequence[Evaluation]) -> "Best":
        """Return the record of the same weights under another key, or this one if their score is not known."""
        scores = self.evaluation or next((row for row in evals if row["version"] == self.version), {})
        if key == self.key or (score := score_in(scores, key)) is None:
            return self
        return Best(key, score, self.version, scores)

    def is_beaten_by(self, evaluation: Evaluation) -> bool:
        merit = _merit(self.key, score_in(evaluation, self.key))
        return merit is not None and merit > _merit(self.key, self.value)


def best_key(config: Config, evals: Sequence[Evaluation]) -> str | None:
    """Return the key that `checkpoint.best` stands for, given the evaluations so far.

    `auto` takes the first set that is not training data. It takes its loss under sft, its accuracy if the first
    reward says right or wrong, and otherwise its reward, since a graded answer may never count as right.
    """
    logged = list({key: None for row in evals for key, value in row.items() if value is not None})
    if (key := config.checkpoint.best) != "auto":
        if key and key not in logged and "/".join([*key.split("/")[:2], "reward"]) in logged:
            scores = [name for name in logged if name != "version"]
            raise InputError(
                f"checkpoint.best is {key}, which evaluations do not log. {suggest(key, scores)}"
            )
        return key
    sets = dict.fromkeys(found[0] for key in logged if (found := re.match("eval/[^/]+/", key)))
    for name in sorted(sets, key=lambda name: any(row.get(f"{name}on_training_data") for row in evals)):
        if f"{name}reward" not in logged and any(f"{name}reward" in row for row in evals):
            return name + ("loss" if f"{name}loss" in logged else "reward")  # so far every episode has failed
        first_reward = next((key for key in logged if key.startswith(f"{name}reward/")), "")
        right_or_wrong = first_reward.endswith(("/math", "/exact")) or config.correct_at != 1
        for score in ("loss", "accuracy" if right_or_wrong else "reward"):
            if name + score in logged:
                return name + score
    return None


def score_in(evaluation: Evaluation, key: str) -> float | None:
    """Return an evaluation's score, or None if it has none, as when every episode of the key's set failed."""
    name = "/".join(key.split("/")[:2])
    all_failed = evaluation.get(f"{name}/reward", 0) is None and key != f"{name}/loss"
    return None if all_failed else evaluation.get(key)


def _merit(key: str, score: Any) -> Any:
    """Turn a score into a number that is higher for better weights: a loss of 2 becomes -2."""
    return -score if score is not None and re.fullmatch("eval/[^/]+/loss", key) else score


def evaluations_without_gain(evals: Sequence[Evaluation], key: str) -> int:
    """Count the evaluations since the first of the best: accuracies of 0.1, 0.3, 0.3 and 0.2 give 2."""
    merits = [_merit(key, score) for row in evals if (score := score_in(row, key)) is not None]
    return len(merits) - 1 - merits.index(max(merits)) if merits else 0
