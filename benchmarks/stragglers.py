"""Steps a minute where one episode in 16 waits ten times a step's compute: `python -m benchmarks.stragglers`.

A small random model plays a game of two turns, with one wait between them. A run with no waits first measures a
step's compute. Each figure is of a whole run, with its first and last steps. What is measured is kept in a file, so
the benchmark can be stopped and started again.
"""

import argparse
import asyncio
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers

from offbeat.config import load_config
from offbeat.trainer import launch
from offbeat.trainer.progress import Progress

BOUND, ONE_IN, TIMES = 4, 16, 10
SCHEDULES: dict[str, dict[str, int]] = {
    "On-policy": {},
    **{f"`sync_interval` {interval}": {"sync_interval": interval} for interval in range(2, BOUND + 2)},
    (OURS := f"`max_staleness` {BOUND}"): {"max_staleness": BOUND},
}


class Stopwatch(Progress):
    def on_start(self, step: int, steps: int) -> None:
        self.started = time.perf_counter()

    def on_step(self, metrics: dict[str, Any]) -> None:
        self.seconds = time.perf_counter() - self.started


def seconds_a_step(model: str, steps: int, wait: float, schedule: dict[str, int]) -> float:
    episodes = itertools.count(1)

    class Game:
        def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
            self.turns, self.wait = 0, wait * (next(episodes) % ONE_IN == 0)
            return f"what is {seed}?", {}

        async def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
            self.turns += 1
            if self.turns == 1:
                await asyncio.sleep(self.wait)
            return "again", sum(map(ord, action)) % 2, self.turns == 2, False, {}

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model": model,
            "gym": Game,
            "schedule": schedule,
            "rollout": {"prompts": 4, "group_size": 8, "turn_tokens": 16, "tool_timeout": 60 + wait},
            "checkpoint": {"every": 0},
            "steps": steps,
            "output": Path(folder, "run"),
        }
        launch.start(load_config(settings), stopwatch := Stopwatch())
    return stopwatch.seconds / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="of each run; every interval divides 60")
    parser.add_argument("--width", type=int, default=256, help="of the random model")
    parser.add_argument("--model", help="a model to use in its place")
    parser.add_argument("--results", type=Path, default=Path("runs/stragglers.json"))
    options = parser.parse_args()
    stored = json.loads(options.results.read_text()) if options.results.exists() else {}
    found = stored.setdefault(f"{options.model or options.width}, {options.steps} steps", {})
    options.results.parent.mkdir(parents=True, exist_ok=True)

    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    import tiny

    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        shape = {"hidden_size": options.width, "intermediate_size": 3 * options.width}
        model = options.model or tiny.save(folder, **shape, initializer_range=0.02)
        seconds_a_step(model, 1, 0.0, {})  # a process's first step loads the kernels
        found["compute"] = found.get("compute") or seconds_a_step(model, 10, 0.0, {})
        for name, schedule in SCHEDULES.items():
            if name not in found:
                found[name] = seconds_a_step(model, options.steps, TIMES * found["compute"], schedule)
                options.results.write_text(json.dumps(stored, indent=2))

    print(f"A step's compute is {found['compute']:.2f} s.\n\n| Schedule | Steps a minute |\n|---|---|")
    for name in SCHEDULES:
        print(f"| {name} | {60 / found[name]:.1f} |")
    best = min(found[name] for name in SCHEDULES if name != OURS)
    print(
        f"\n{OURS} makes {found['On-policy'] / found[OURS]:.2f} times the steps of on-policy, "
        f"and {best / found[OURS]:.2f} times those of the best interval."
    )


if __name__ == "__main__":
    main()
