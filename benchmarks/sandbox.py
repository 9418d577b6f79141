"""Grades a set's own solutions with `reward: code` or `reward: sql`, and prints the rate and the failures.

python benchmarks/sandbox.py data.train=mbpp/test.jsonl reward=code
"""

import contextlib
import sys
import time

from offbeat.config.loading import load_config, parse_overrides
from offbeat.data import load_data
from offbeat.rewards import posed
from offbeat.rewards.builtin import SANDBOXED

config = load_config(None, *parse_overrides(sys.argv[1:]))
problems = posed(load_data(config.data, seed=0).train, config)
with contextlib.closing(SANDBOXED[config.reward[0].fn](config.reward[0])) as reward:
    started = time.perf_counter()
    faults = reward.each(reward.gold_fault, problems)
    seconds = time.perf_counter() - started
for problem, fault in zip(problems, faults, strict=True):
    if fault:
        print(f"{problem.origin}: {fault}")
print(f"{faults.count(None)} of {len(problems)} pass, at {len(problems) / seconds:.0f} a second")
