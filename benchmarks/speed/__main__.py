"""Runs the benchmark: python -m benchmarks.speed GSM8K_TRAIN [SECTION ...]"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.speed.bench import Bench
from benchmarks.speed.case import Case
from benchmarks.speed.sections import EXTRA, SECTIONS
from offbeat.models.hardware import choose_device, has_bfloat16

known = SECTIONS | EXTRA
parser = argparse.ArgumentParser(
    description="Time offbeat beside TRL and llama.cpp. Run nothing else meanwhile."
)
parser.add_argument("data", help="GSM8K's training file, or `hub` to download it")
parser.add_argument("sections", nargs="*", help=f"by default {', '.join(SECTIONS)}; also {', '.join(EXTRA)}")
parser.add_argument(
    "--dtypes", nargs="*", choices=["bfloat16", "float32"], help="by default all that are native"
)
parser.add_argument(
    "--gguf", nargs="*", type=Path, default=[], help="16-bit copies of the model, for llama.cpp"
)
parser.add_argument("--model", default=Case.model, help="the model of every section but the recipes")
parser.add_argument("--geoquery", type=Path, help="a folder with train.jsonl and geography.sqlite, for `sql`")
parser.add_argument("--results", type=Path, help="a file that keeps finished cases, so that a run can resume")
arguments = parser.parse_args()
if unknown := set(arguments.sections) - set(known):
    parser.error(f"there is no section {min(unknown)}")
if missing := [file for file in arguments.gguf if not file.is_file()]:
    parser.error(f"there is no file {missing[0]}")

native = ["bfloat16", "float32"] if has_bfloat16(choose_device("auto")) else ["float32"]
with tempfile.TemporaryDirectory() as folder:
    bench = Bench(arguments.results, Path(folder), arguments.gguf, arguments.geoquery)
    for dtype in arguments.dtypes or (native[:1] if arguments.sections == ["quick"] else native):
        print(f"\n## {dtype} on {bench.threads} threads, with src at {bench.commit}", flush=True)
        base = Case(model=arguments.model, data=arguments.data, dtype=dtype)
        for name in arguments.sections or SECTIONS:
            known[name](bench, base)
