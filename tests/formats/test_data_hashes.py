"""A run of the first release finds its data and its holdout again, although messages are now read otherwise."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from offbeat.config import load_config
from offbeat.data import load_data
from offbeat.inputs.reading import data_hash


def conversation(n):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"n": n})}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": f"Rule {n}."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "1"},
    ]


def tools(n):
    return [{"name": "f", "parameters": {"properties": {f"key{n % 2}": {"type": "string"}}}}]


def sharegpt(n):
    turns = {
        "human": f"Go {n}.",
        "function_call": json.dumps({"name": "f", "arguments": {"n": -n}}),
        "observation": "1",
    }
    return [{"from": who, "value": text, "weight": 1} for who, text in turns.items()]


def settings_of(kind, folder, count=8):
    rows = [{"prompt": conversation(n), "tools": tools(n), "answer": str(n)} for n in range(count)]
    if kind == "sharegpt":
        rows = [{"conversations": sharegpt(n), "answer": str(n)} for n in range(count)]
    if kind == "rollouts":
        rows = [row | {"completion": "1", "reward": 1.0} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := folder / "rows.parquet")
    return (
        {"data.rollouts": str(file)}
        if kind == "rollouts"
        else {"data.train": str(file), "data.holdout": 0.25}
    )


RELEASED = {
    "openai": ("165e5b82256f070f", ["6", "1"]),
    "sharegpt": ("fb170931ca577ebd", ["6", "0"]),
    "rollouts": ("115a7edec36a2490", []),
}  # as the release's own code gives them


@pytest.mark.parametrize("kind", RELEASED)
def test_the_hash_and_the_holdout_are_the_releases(kind, tmp_path):
    digest, held = RELEASED[kind]
    config = load_config(settings_of(kind, tmp_path), {"data.version": 1})
    assert data_hash(config)[:16] == digest
    if held:
        problems = load_data(config.data, config.seed).eval["holdout"]
        assert [problem.answer for problem in problems] == held
        assert problems[0].prompt[-1]["role"] == "tool" and "n" in dict(
            problems[0].prompt[-2]["tool_calls"][0]["function"]["arguments"]
        )
    assert data_hash(load_config(settings_of(kind, tmp_path, count=9), {"data.version": 1}))[:16] != digest
