"""Make two training sets that a run goes through many times: `python experiments/sums/small_sets.py runs/sums`.

In `half-hard.jsonl`, every other problem adds numbers of three digits, which the model has never seen.
"""

import json
import random
import sys
from pathlib import Path

SIZE = 256

if __name__ == "__main__":
    folder, draws = Path(sys.argv[1]), random.Random(0)
    lines = (folder / "train.jsonl").read_text().splitlines()[:SIZE]
    (folder / "all-easy.jsonl").write_text("\n".join(lines) + "\n")
    for index in range(0, SIZE, 2):
        numbers = [draws.randint(100, 999) for _ in range(4)]
        lines[index] = json.dumps({"prompt": "+".join(map(str, numbers)) + "=", "answer": str(sum(numbers))})
    (folder / "half-hard.jsonl").write_text("\n".join(lines) + "\n")
