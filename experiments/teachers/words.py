"""Write the word-problem sets with overlaps removed: `python experiments/teachers/words.py DATA OUTPUT`.

SVAMP was made by varying ASDiv's problems, and MAWPS shares problems with both. So two problems count as the same
when their words mostly are, whatever their numbers.
"""

import random
import re
import sys
from pathlib import Path

from offbeat.config import Data
from offbeat.data import load_problems, prompt_identity
from offbeat.records import Problem
from offbeat.runs.files import write_lines

SAME_ABOVE = 0.8  # shared words, over the words in either
# Left to itself the model rambles: it runs out of tokens, and few groups hold a right answer to learn from.
INSTRUCTION = "Answer with one equation."
EXAMPLES = {
    "Ann has 9 pens and loses 2. How many are left?": "9 - 2 = 7",
    "A box holds 4 eggs. How many eggs are in 3 boxes?": "4 * 3 = 12",
    "Bo had 15 cards and got 6 more. How many has he now?": "15 + 6 = 21",
}


def words(problem: Problem) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z]+", prompt_identity(problem.prompt).lower()))


def overlaps(these: frozenset[str], others: set[frozenset[str]]) -> bool:
    return any(len(these & those) > SAME_ABOVE * len(these | those) for those in others)


def read(path: Path) -> list[Problem]:
    """Without repeats or answers in words, and shuffled so that `eval.limit` takes a fair sample."""
    numeric = (
        p for p in load_problems(str(path), Data(), "eval") if re.fullmatch(r"-?[\d.]+", p.answer or "")
    )
    problems = list({prompt_identity(problem.prompt): problem for problem in numeric}.values())
    random.Random(0).shuffle(problems)
    return problems


def row(problem: Problem) -> dict[str, object]:
    turns = [("system", INSTRUCTION)]
    for question, answer in EXAMPLES.items():
        turns += [("user", question), ("assistant", answer)]
    turns.append(("user", str(problem.prompt)))
    return {"prompt": [{"role": role, "content": text} for role, text in turns], "answer": problem.answer}


def prepare(data: Path, folder: Path) -> None:
    sets = {name: read(data / name / "test.jsonl") for name in ("svamp", "asdiv", "mawps")}
    tested = {words(problem) for problem in sets["svamp"] + sets["asdiv"]}
    everything = len(sets["mawps"])
    sets["mawps"] = [problem for problem in sets["mawps"] if not overlaps(words(problem), tested)]
    print(
        f"{everything - len(sets['mawps'])} of MAWPS's {everything} problems overlap an eval set.",
        file=sys.stderr,
    )
    for name, problems in sets.items():
        write_lines(folder / f"{name}.jsonl", map(row, problems))


if __name__ == "__main__":
    prepare(Path(sys.argv[1]), Path(sys.argv[2]))
