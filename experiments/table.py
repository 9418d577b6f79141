"""Print a sweep's figures for docs/results.md: `python experiments/table.py SWEEP_FOLDER TARGET_ACCURACY`.

Each line is one setting. Figures are means over its seeds, but those until the target are medians.
"""

import collections
import math
import sys
from pathlib import Path
from statistics import fmean, median

from race import accuracy

import offbeat


def accuracies(run: offbeat.Run) -> dict[int, float]:
    return {row["version"]: accuracy(row) for row in run.evals}


def spent(run: offbeat.Run, key: str, target: float) -> float:
    """Add a metric up until the first evaluation that reaches the target."""
    reached = [version for version, accuracy in accuracies(run).items() if accuracy >= target]
    return sum(row.get(key, 1) for row in run.metrics[: reached[0]]) if reached else math.inf


def mean_of(runs: list[offbeat.Run], key: str) -> float:
    values = [row[key] for run in runs for row in run.metrics if row.get(key) is not None]
    return fmean(values) if values else math.nan


def describe(runs: list[offbeat.Run], target: float) -> str:
    curves = [list(accuracies(run).values()) for run in runs]
    ends = " ".join(f"{curve[-1]:.0%}" for curve in curves)
    steps, seconds, tokens = (
        median(spent(run, key, target) for run in runs) for key in ("steps", "seconds", "tokens")
    )
    means = ("clip_fraction", "signal_fraction", "sync_interval")
    return (
        f"ends at {fmean(curve[-1] for curve in curves):.1%} ({ends}), peak {fmean(map(max, curves)):.1%}, "
        f"{mean_of(runs, 'seconds') * len(runs[0].metrics):.1f} s in all; "
        f"until {target:.0%}: {steps} steps, {seconds:.1f} s, {tokens} tokens; "
        + ", ".join(f"{key} {mean_of(runs, key):.2f}" for key in means)
    )


if __name__ == "__main__":
    settings = collections.defaultdict(list)
    for record in sorted(Path(sys.argv[1]).glob("*/run.json")):
        if (run := offbeat.Run(record.parent)).status == "finished":
            settings[record.parent.name.rpartition("_seed")[0]].append(run)
    for name, runs in settings.items():
        print(f"{name}: {describe(runs, float(sys.argv[2]))}")
