"""Runs the benchmark: python -m benchmarks.speed GSM8K_TRAIN [SECTION ...]"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.speed.bench import Bench, print_table
from benchmarks.speed.case import Case
from benchmarks.speed.sections import EXTRA, SECTIONS
from offbeat.models.hardware import choose_device, has_bfloat16

known = SECTIONS | EXTRA
parser = argparse.ArgumentParser(description="Time offbeat against its targets. Run nothing else meanwhile.")
parser.add_argument("data", help="GSM8K's training file, or `hub` to download it")
parser.add_argument("sections", nargs="*", help=f"by default {', '.join(SECTIONS)}; also {', '.join(EXTRA)}")
parser.add_argument(
    "--dtypes", nargs="*", choices=["bfloat16", "float32"], help="by default all that are native"
)
parser.add_argument(
    "--gguf", nargs="*", type=Path, default=[], help="16-bit copies of the model, for llama.cpp"
)
parser.add_argument("--model", default=Case.model, help="another model, to which the targets do not apply")
parser.add_argument("--results", type=Path, help="a file that keeps finished cases, so that a run can resume")
arguments = parser.parse_args()
if unknown := set(arguments.sections) - set(known):
    parser.error(f"there is no section {min(unknown)}")
if missing := [file for file in arguments.gguf if not file.is_file()]:
    parser.error(f"there is no file {missing[0]}")

native = ["bfloat16", "float32"] if has_bfloat16(choose_device("auto")) else ["float32"]
with tempfile.TemporaryDirectory() as folder:
    bench = Bench(arguments.results, Path(folder), arguments.gguf)
    for dtype in arguments.dtypes or (native[:1] if arguments.sections == ["quick"] else native):
        print(f"\n## {dtype} on {bench.threads} threads, with src at {bench.commit}", flush=True)
        base = Case(model=arguments.model, data=arguments.data, dtype=dtype)
        rows = [row for name in arguments.sections or SECTIONS for row in known[name](bench, base) or ()]
        if rows:
            print_table(f"Targets in {dtype}", ["Workload", "Measured", "Target", "Met"], rows)
