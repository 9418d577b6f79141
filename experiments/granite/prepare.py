"""Writes the files that Granite's experiments need, beside the published sets.

python experiments/granite/prepare.py DATA OUT
"""

import csv
import random
import re
import sqlite3
import sys
from pathlib import Path

from offbeat.runs.files import read_lines, write_lines

SHOTS, SHORT, BANKING = 8, 350, 400


def read(path: Path) -> list[dict]:
    return list(read_lines(path.resolve(strict=True)))


def with_shots(train: list[dict], test: list[dict]) -> list[dict]:
    """Put the first eight short training problems before each question, since the model's card has eight."""
    shots = []
    for row in [row for row in train if len(row["question"] + row["answer"]) < SHORT][:SHOTS]:
        working = re.sub("<<.*?>>", "", row["answer"]).replace("####", "The answer is")
        shots += [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": working}]
    return [
        {"prompt": [*shots, {"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in test
    ]


def with_rows(questions: list[dict], database: Path) -> list[dict]:
    """Keep the questions whose gold returns something, since many wrong queries also return nothing."""
    connection = sqlite3.connect(f"{database.resolve().as_uri()}?mode=ro", uri=True)
    return [row for row in questions if connection.execute(row["sql"]).fetchone()]


def write_banking(test: Path, out: Path) -> None:
    """Write a random part of the test set, and the same with the categories listed, for a model that never saw them."""
    with test.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    listed = "\n".join(sorted({row["category"] for row in rows}))
    system = f"These are the categories:\n{listed}\nReply with one of them, and nothing else."
    rows = random.Random(0).sample(rows, BANKING)
    write_lines(out / "banking77.jsonl", rows)
    asked = [
        {"system": system, "prompt": f"Name the category: {row['text']}", "answer": row["category"]}
        for row in rows
    ]
    write_lines(out / "banking77-listed.jsonl", asked)


def main(data: Path, out: Path) -> None:
    gsm8k, geoquery = data / "gsm8k", data / "geoquery"
    write_lines(out / "gsm8k.jsonl", with_shots(read(gsm8k / "train.jsonl"), read(gsm8k / "test.jsonl")))
    database = geoquery / "geography.sqlite"
    questions = with_rows(read(geoquery / "test.jsonl"), database)
    # They are published by kind of query, so the first hundred would be no fair sample.
    random.Random(0).shuffle(questions)
    write_lines(out / "geoquery-train.jsonl", with_rows(read(geoquery / "train.jsonl"), database))
    write_banking(data / "banking77" / "test.csv", out)
    # This comes last, since make takes it as the sign that all are written.
    write_lines(out / "geoquery.jsonl", questions)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
