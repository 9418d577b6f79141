"""Does memory stay flat? Trains a small random model for 1,500 steps: python benchmarks/long_run.py (Linux)."""

import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers

from offbeat.config import load_config
from offbeat.trainer import launch
from offbeat.trainer.progress import Progress


class Meter(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.mib: dict[int, float] = {}

    def on_step(self, metrics: dict[str, Any]) -> None:
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        self.mib[metrics["step"] + 1] = resident_pages * resource.getpagesize() / 2**20


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    import tiny

    transformers.logging.disable_progress_bar()
    meter = Meter()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model": tiny.save(Path(folder, "model")),
            "data": {"train": "arithmetic", "eval": "arithmetic"},
            "reward": lambda completions, **_: [len(text) % 2 for text in completions],
            "rollout": {"prompts": 4, "max_tokens": 16},
            "schedule": {"sync_interval": 20},
            "eval": {"limit": 16},
            "steps": 1500,
            "output": Path(folder, "run"),
        }
        launch.start(load_config(settings), meter)
    for step in (50, 300, 1500):
        print(
            f"step {step}: {meter.mib[step]:.0f} MiB, {meter.mib[step] / meter.mib[50] - 1:+.1%} on step 50"
        )


if __name__ == "__main__":
    main()
