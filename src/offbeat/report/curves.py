"""This module turns runs' logs into the lines of a figure, smoothed and with their spread over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from offbeat.config.fields import suggest
from offbeat.errors import InputError
from offbeat.report.pooling import Pool, Trial

Series = dict[int, float]  # step to value


@dataclass(frozen=True)
class Curve:
    """A curve is one pool's line. `low` and `high` span the seeds, or are a lone seed's evaluation interval."""

    steps: list[int]
    mean: list[float]
    low: list[float]
    high: list[float]
    seeds: list[int]  # how many runs have each step


def is_eval(metric: str) -> bool:
    return metric.startswith("eval/")


def is_eval_reward(metric: str) -> bool:
    """Returns whether a metric is `eval/<set>/reward/<name>`, whose name is the user's and may look like ours."""
    return is_eval(metric) and short_name(metric).startswith("reward/")


def is_on_training_data(metric: str, pools: Iterable[Pool]) -> bool:
    """Returns whether, in any of these runs, a metric scores an eval set that is the training data itself."""
    mark = "/".join([*metric.split("/")[:2], "on_training_data"])
    return is_eval(metric) and any(series(trial, mark) for pool in pools for trial in pool.trials)


def is_stop_reason(metric: str) -> bool:
    return metric.startswith("stop/")


def series(trial: Trial, metric: str) -> Series:
    """Returns one metric of a run by step. An evaluation of the weights after v updates is placed at step v."""
    rows, position = (trial.evals, "version") if is_eval(metric) else (trial.metrics, "step")
    if is_stop_reason(metric):  # a step that logs only other reasons has none of this one
        rows = [{metric: 0.0} | row for row in rows if any(map(is_stop_reason, row))]
    return {row[position]: row[metric] for row in rows if _is_number(row.get(metric))}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def logged_metrics(trials: Iterable[Trial]) -> list[str]:
    rows = (row for trial in trials for row in (*trial.evals, *trial.metrics))
    keys = dict.fromkeys(key for row in rows for key, value in row.items() if _is_number(value))
    of_sets = [key for key in keys if is_eval(key) and not is_eval_reward(key)]
    bounds = {key for key in of_sets if key.endswith(("_low", "_high", "/problems", "/on_training_data"))}
    return [key for key in keys if key not in {"step", "version", "format_version", *bounds}]


def matching(names: Iterable[str], logged: Sequence[str]) -> list[str]:
    """Returns the logged metrics that these names mean. `accuracy` means that of every eval set."""
    found = []
    for name in names:
        found += [name] if name in logged else [key for key in logged if short_name(key) == name]
    return list(dict.fromkeys(found))


def require(names: Sequence[str], logged: Sequence[str], flag: str) -> list[str]:
    for name in names:
        if not matching([name], logged):
            choices = dict.fromkeys([*map(short_name, logged), *logged])
            hint = suggest(name, choices) if logged else "No step has finished yet."
            raise InputError(f"{flag}: no run has logged {name}. {hint}")
    return matching(names, logged)


def short_name(metric: str) -> str:
    return metric.split("/", 2)[-1] if is_eval(metric) else metric


def smoothed(values: Series, width: int) -> Series:
    """Returns the mean over a centred window of `width` steps: 0, 3, 0, 3 at width 3 gives 1.5, 1, 2, 1.5."""
    if width == 1:
        return values
    steps, numbers = np.array(list(values)), np.array(list(values.values()), dtype=float)
    starts = np.searchsorted(steps, steps - width // 2)
    ends = np.searchsorted(steps, steps + (width - 1) // 2, side="right")
    windows = zip(values, starts, ends, strict=True)
    return {step: float(numbers[start:end].sum() / (end - start)) for step, start, end in windows}


def curve(pool: Pool, metric: str, smooth: int) -> Curve:
    """Returns a pool's line for one metric. Evaluations are not smoothed, since they are too far apart."""
    at_step = defaultdict(list)
    for trial in pool.trials:
        for step, value in smoothed(series(trial, metric), 1 if is_eval(metric) else smooth).items():
            at_step[step].append(value)
    lone = is_eval(metric) and len(pool.trials) == 1
    low, high = (series(pool.trials[0], f"{metric}_{end}") if lone else {} for end in ("low", "high"))
    steps = sorted(at_step)
    return Curve(
        steps,
        mean=[sum(at_step[step]) / len(at_step[step]) for step in steps],
        low=[low.get(step, min(at_step[step])) for step in steps],
        high=[high.get(step, max(at_step[step])) for step in steps],
        seeds=[len(at_step[step]) for step in steps],
    )
