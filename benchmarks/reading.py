"""Time and peak memory of `load_data` as files grow, to show that both are linear.

Usage: python benchmarks/reading.py [--rows 100000 1000000] [--formats jsonl csv parquet]
"""

import argparse
import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offbeat.config import Data
from offbeat.data import load_data


def write(path: Path, count: int) -> None:
    rows = (
        {
            "id": n,
            "question": f"A shop has {n} pens and buys 7 more. How many now?",
            "answer": f"{n} + 7\n#### {n + 7}",
        }
        for n in range(count)
    )
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "question", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path, count: int) -> tuple[float, float, float]:
    """Seconds on the clock and on the CPU, and peak MiB."""
    start, cpu_start = time.perf_counter(), time.process_time()
    dataset = load_data(Data(train=str(path)), seed=0)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    assert len(dataset.train) == count and dataset.train[-1].answer == str(count + 6)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, cpu_seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A process's peak memory never falls, so each measurement gets its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument(
        "--formats", nargs="+", choices=["jsonl", "csv", "parquet"], default=["jsonl", "csv", "parquet"]
    )
    arguments = parser.parse_args()
    print("| Format | Rows | File, MiB | Seconds | CPU seconds | Peak MiB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for kind in arguments.formats:
            for count in arguments.rows:
                path = Path(folder, f"rows.{kind}")
                in_fresh_process(write, path, count)
                seconds, cpu_seconds, peak = in_fresh_process(measure, path, count)
                size = path.stat().st_size / 2**20
                print(
                    f"| {kind} | {count:,} | {size:.0f} | {seconds:.1f} | {cpu_seconds:.1f} | {peak:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
