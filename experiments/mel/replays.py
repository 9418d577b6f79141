"""Pool the lessons of each setting's seeds, and compare replays with their control: `replays.py RUN...`."""

import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import scipy.stats

import offbeat


def share(lessons: list[dict[str, Any]], key: str) -> str:
    known = [lesson[key] for lesson in lessons if lesson[key] is not None]
    return f"{sum(known)} of {len(known)} ({statistics.fmean(known):.0%})" if known else ""


def paired_p(lessons: list[dict[str, Any]]) -> str:
    """McNemar's exact test: of the problems where the two replays differ, does either win more often?"""
    pairs = [(lesson["replay_correct"], lesson["control_correct"]) for lesson in lessons]
    own, other = pairs.count((True, False)), pairs.count((False, True))
    return f"{scipy.stats.binomtest(own, own + other).pvalue:.2g}" if own + other else ""


def mean_by_version(runs: list[offbeat.Run], key: str) -> str:
    values = defaultdict(list)
    for row in (row for run in runs for row in run.metrics if row[key] is not None):
        values[row["step"] - row["staleness"]].append(row[key])
    return ", ".join(f"{statistics.fmean(values[version]):.2f}" for version in sorted(values))


if __name__ == "__main__":
    settings = defaultdict(list)
    for folder in map(Path, sys.argv[1:]):
        if (run := offbeat.Run(folder)).status == "finished":
            settings[re.sub(r"(_seed|-)\d+$", "", folder.name)].append(run)
    for name, runs in settings.items():
        lessons = [lesson for run in runs for lesson in run.lessons()]
        print(f"{name}, {len(runs)} seeds")
        for what, some in (
            ("all", lessons),
            ("not stating the answer", [x for x in lessons if not x["leaks"]]),
        ):
            print(
                f"  {what}: right with their own lesson {share(some, 'replay_correct')}, "
                f"with another's {share(some, 'control_correct')}, p {paired_p(some)}"
            )
        print(f"  state the answer: {share(lessons, 'leaks')}")
        for key in ("mel/nll", "mel/plain_pass_rate", "mel/time_share"):
            print(f"  {key} by version: {mean_by_version(runs, key)}")
