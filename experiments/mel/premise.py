"""Test MEL's premise, that a lesson helps on its own problem: `python experiments/mel/premise.py DATA OUTPUT`.

The model writes a lesson for each problem on which it is sometimes right. It then answers afresh with that lesson,
with another problem's, and with none. Each round is added to OUTPUT, so the script can be stopped and started again.
"""

import itertools
import json
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats

from offbeat.config import Data, ModelSettings, SamplerSettings, load_config
from offbeat.data import encode_prompt, load_problems
from offbeat.inference import generate, load_sampler
from offbeat.methods.mel import load_prompts
from offbeat.models import load_model, load_tokenizer
from offbeat.records import Problem, Trajectory
from offbeat.rewards import Scorer, states_answer
from offbeat.samples import Request
from offbeat.seeds import derive_seed

SETTINGS = {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct", "rollout.cache_gib": 3}
LESSONS, ROUND, GROUP, REPLAYS = 100, 52, 4, 2
ANSWER_TOKENS, LESSON_TOKENS = 28, 100
REPLAY_TOKENS = 96  # After a lesson the model often answers in sentences, which must not count against it.
HINTS = ("own", "other", "none")
# Answers in sentences are four times as long, which a CPU cannot afford.
ASK = " Reply with one equation."
EXAMPLES = [
    {
        "role": "user",
        "content": "Ann had 9 pens. She lost 2 and bought 5. How many pens does she have?" + ASK,
    },
    {"role": "assistant", "content": "9 - 2 + 5 = 12"},
    {"role": "user", "content": "Each of 4 boxes holds 6 eggs. How many eggs are there?" + ASK},
    {"role": "assistant", "content": "4 * 6 = 24"},
]

Row = dict[str, Any]


class Student:
    def __init__(self) -> None:
        self.config = load_config(SETTINGS)
        self.tokenizer, self.scorer = (
            load_tokenizer(ModelSettings.of(self.config)),
            Scorer(self.config.reward),
        )
        self.engine = load_sampler(
            load_model(ModelSettings.of(self.config), self.tokenizer, trainable=False),
            SamplerSettings.of(self.config),
        )

    def write(self, stage: str, problems: list[Problem], count: int, max_tokens: int) -> list[list[Row]]:
        requests = [
            Request(
                encode_prompt(problem, self.tokenizer, Data()),
                [derive_seed(stage, str(problem.prompt), index) for index in range(count)],
                max_tokens,
                temperature=1.0,
            )
            for problem in problems
        ]
        return [
            [
                {"text": self.tokenizer.decode(s.token_ids, skip_special_tokens=True), "cut": s.truncated}
                for s in samples
            ]
            for samples in generate(self.engine, requests)
        ]

    def solve(self, stage: str, problems: list[Problem], count: int, max_tokens: int) -> list[list[Row]]:
        asked = [Problem([*EXAMPLES, {"role": "user", "content": f"{one.prompt}{ASK}"}]) for one in problems]
        groups = self.write(stage, asked, count, max_tokens)
        for problem, group in zip(problems, groups, strict=True):
            scores, _ = self.scorer.score([Trajectory(problem, row["text"]) for row in group], 0)
            for row, score in zip(group, scores, strict=True):
                row["correct"] = score.correct
        return groups


def one_round(student: Student, problems: list[Problem]) -> list[Row]:
    prompts, mixed, analyses = load_prompts(str(Path(__file__).with_name("short_prompts.yaml"))), [], []
    for problem, group in zip(
        problems, student.solve("rollout", problems, GROUP, ANSWER_TOKENS), strict=True
    ):
        # An answer that ran out of tokens has no mistake to learn from.
        right, wrong = (
            [x["text"] for x in group if x["correct"] == ok and not x["cut"]] for ok in (True, False)
        )
        if right and wrong:
            mixed.append(problem)
            analyses.append(prompts.for_analysis(problem, wrong[0], right[0]))
    lessons = [lesson for (lesson,) in student.write("lesson", analyses, 1, LESSON_TOKENS)]
    texts = [lesson["text"] for lesson in lessons]
    asked = [
        variant
        for problem, own, other in zip(mixed, texts, texts[1:] + texts[:1], strict=True)
        for variant in (prompts.for_replay(problem, own), prompts.for_replay(problem, other), problem)
    ]
    replays = iter(student.solve("replay", asked, REPLAYS, REPLAY_TOKENS))
    return [
        {"analysis": analysis.prompt, "gold": problem.answer, "lesson": lesson}
        | {"leaks": states_answer(lesson["text"], problem.answer or "")}
        | {hint: next(replays) for hint in HINTS}
        for problem, analysis, lesson in zip(mixed, analyses, lessons, strict=True)
    ]


def with_interval(per_problem: np.ndarray) -> str:
    """The interval is over problems, since the replays of one problem are not independent."""
    low, high = scipy.stats.ttest_1samp(per_problem, 0).confidence_interval()
    return f"{100 * per_problem.mean():.1f} ({100 * low:.1f} to {100 * high:.1f})"


def summarise(name: str, rows: list[Row]) -> None:
    rates = {h: np.array([np.mean([x["correct"] for x in row[h]]) for row in rows]) for h in HINTS}
    print(f"{name}: {len(rows)} problems, {sum(row['lesson']['cut'] for row in rows)} lessons cut off")
    for hint in HINTS:
        cut = np.mean([x["cut"] for row in rows for x in row[hint]])
        print(f"  right with {hint}: {with_interval(rates[hint])}, {cut:.0%} cut off")
    for hint in HINTS[1:]:
        print(f"  own minus {hint}: {with_interval(rates['own'] - rates[hint])}")


def main(data: Path, output: Path) -> None:
    problems = load_problems(str(data / "svamp" / "test.jsonl"), Data(), "eval")
    random.Random(0).shuffle(problems)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.touch()
    rounds, student = [json.loads(line) for line in output.read_text().splitlines()], None
    while sum(map(len, rounds)) < LESSONS:
        student = student or Student()
        rounds.append(one_round(student, problems[len(rounds) * ROUND :][:ROUND]))
        with output.open("a") as lines:
            print(json.dumps(rounds[-1]), file=lines)
        print(f"{sum(map(len, rounds))} lessons from {len(rounds) * ROUND} problems", file=sys.stderr)
    rows = list(itertools.chain(*rounds))
    summarise("All", rows)
    summarise("The lesson states the answer", [row for row in rows if row["leaks"]])
    summarise("It does not", [row for row in rows if not row["leaks"]])
    summarise("The lesson is whole", [row for row in rows if not row["lesson"]["cut"]])
    summarise("All replays are", [row for row in rows if not any(x["cut"] for h in HINTS for x in row[h])])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
