"""python -m benchmarks.speed GSM8K_TRAIN [SECTION ...]"""

import argparse
from pathlib import Path

from benchmarks.speed.bench import Bench
from benchmarks.speed.case import Case
from benchmarks.speed.sections import SECTIONS

parser = argparse.ArgumentParser(description="Time offbeat beside TRL. Run nothing else meanwhile.")
parser.add_argument("data", help="GSM8K's training file, or `hub` to download it")
parser.add_argument("sections", nargs="*", help=f"from {', '.join(SECTIONS)}; all but quick by default")
parser.add_argument(
    "--results", type=Path, help="a file that keeps finished cases, so that a run can be resumed"
)
arguments = parser.parse_args()
if unknown := set(arguments.sections) - set(SECTIONS):
    parser.error(f"there is no section {min(unknown)}")

bench = Bench(arguments.results)
for name in arguments.sections or [name for name in SECTIONS if name != "quick"]:
    SECTIONS[name](bench, Case(data=arguments.data))
