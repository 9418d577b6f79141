"""Print each run's seconds until a reward: `python experiments/slow_tool/seconds.py runs/slow-tool 0.85`.

No name comes twice in these runs, so the training reward is an accuracy on new problems. A run has reached the target
once three steps in a row have that mean. Stale batches show older weights, which counts against `max_staleness`.
"""

import math
import sys
from pathlib import Path
from statistics import fmean

import offbeat

WINDOW = 3

if __name__ == "__main__":
    for record in sorted(Path(sys.argv[1]).glob("*/run.json")):
        run = offbeat.Run(record.parent)
        rewards, seconds = ([row[key] or 0.0 for row in run.metrics] for key in ("reward", "seconds"))
        ends = range(WINDOW, len(rewards) + 1)
        steps = next((end for end in ends if fmean(rewards[end - WINDOW : end]) >= float(sys.argv[2])), None)
        accuracy = run.evals[-1]["eval/lookup/accuracy"] if run.status == "finished" else math.nan
        reached = f"{sum(seconds[:steps]):.0f} s and {steps} steps" if steps else "not reached"
        print(f"{run.path.name}: {reached}; {sum(seconds):.0f} s in all, ends at {accuracy:.0%}")
