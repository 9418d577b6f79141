"""Time and peak memory from the start of a process to the point where a run would load its weights.

Usage: python benchmarks/startup.py [--rows 200 200000] [--model NAME]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

QUESTION = (
    "A shop has {} pens on its shelves on Monday morning. During the week it sells 12 pens each day for five days, "
    "and on Saturday a van brings 67 more from the warehouse. How many pens does the shop have when it closes on "
    "Saturday?"
)
SET_UP = """
import sys
from offbeat.config import load_config, parse_overrides
from offbeat.trainer.setup import set_up
with set_up(load_config(None, *parse_overrides(sys.argv[1:]))) as setup:
    assert all(setup.inputs.train[index].ids for index in setup.method.order.of_step(0))
"""
COMMANDS = {"train": ["-c", SET_UP], "check": ["-m", "offbeat", "check"]}


def measure(arguments: list[str]) -> tuple[float, float]:
    """Seconds on the clock, and peak MiB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 200_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    print("| Command | Rows | Seconds | Peak MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        for count in arguments.rows:
            rows = (
                {"question": QUESTION.format(n), "answer": f"{n} + 7\n#### {n + 7}"} for n in range(count)
            )
            with path.open("w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
            for name, command in COMMANDS.items():
                seconds, peak = measure([*command, f"model={arguments.model}", f"data.train={path}"])
                print(f"| `{name}` | {count:,} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
