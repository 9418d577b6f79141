"""Choose the bound of `sync_interval: auto`: `python experiments/sums/bound.py`. No figure uses these seeds."""

import itertools
import statistics
from pathlib import Path

import offbeat
from offbeat.trainer import schedule

BOUNDS, RATES, SEEDS = (0.01, 0.03, 0.1, 0.3), (1e-4, 3e-4), (100, 101)


def run_with(bound: float, rate: float, seed: int) -> offbeat.Run:
    schedule.DRIFT_BOUND, folder = bound, Path(f"runs/sums/bound/{bound}_{rate}_{seed}")
    if folder.exists():
        return offbeat.resume(folder)
    changes = {"schedule.sync_interval": "auto", "optim.lr": rate, "eval.every": 0, "log.kl_share": 0}
    return offbeat.train(Path(__file__).with_name("base.yaml"), **changes, seed=seed, output=str(folder))


if __name__ == "__main__":
    for rate, bound in itertools.product(RATES, BOUNDS):
        runs = [run_with(bound, rate, seed) for seed in SEEDS]
        accuracy = statistics.fmean(run.evals[-1]["eval/sums/accuracy"] for run in runs)
        interval = statistics.fmean(row["sync_interval"] for run in runs for row in run.metrics)
        print(
            f"lr {rate:g}, bound {bound:g}: accuracy {accuracy:.1%}, mean interval {interval:.1f}", flush=True
        )
