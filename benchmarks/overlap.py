"""How well a cluster overlaps sampling with learning, on one core each: `python -m benchmarks.overlap`.

The same run is timed with the two taking turns, which gives each one's time alone, and then with `sync_offset` 1.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.case import text_hash
from offbeat.config import load_config, parse_overrides
from offbeat.trainer import launch

STEPS = 8
SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": {"train": "arithmetic"},
    "rollout": {"prompts": 2, "group_size": 8, "max_tokens": 24},
    "cluster": {"samplers": 1, "learners": 1, "cpus": 1},
    "checkpoint": {"every": 0},
    "steps": STEPS,
}


def seconds(offset: int) -> dict[str, float]:
    """Means over the steps at which both sides have work: not the first two, nor the last."""
    with tempfile.TemporaryDirectory() as folder:
        own = {"reward": text_hash, "schedule.sync_offset": offset, "output": Path(folder, "run")}
        steady = launch.start(load_config(SETTINGS, own, *parse_overrides(sys.argv[1:]))).metrics[2:-1]
    return {
        key: statistics.fmean(row[key] for row in steady) for key in steady[0] if key.startswith("seconds")
    }


if __name__ == "__main__":
    in_turn, overlapped = seconds(offset=0), seconds(offset=1)
    print("| Schedule | Step, s | Sampling, s | Learning, s |\n|---|---|---|---|")
    for name, found in (("In turn", in_turn), ("Overlapped", overlapped)):
        print(
            f"| {name} | {found['seconds']:.2f} | {found['seconds/sampling']:.2f} | {found['seconds/learning']:.2f} |"
        )
    for name, found in (("alone", in_turn), ("in the same run", overlapped)):
        slower = max(found["seconds/sampling"], found["seconds/learning"])
        print(f"An overlapped step takes {overlapped['seconds'] / slower:.2f} times the slower side {name}.")
