import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import tiny
from runs_support import train

from offbeat.commands import check as checking
from offbeat.config import load_config
from offbeat.config.loading import RECIPES
from offbeat.errors import InputError

NAMES = sorted(file.stem for file in RECIPES.glob("*.yaml"))
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def row_for(reward, i):
    question = f"what is {i}+1?"
    return {
        "tool_call": {"prompt": question, "answer": CALL},
        "sql": {"question": question, "sql": f"SELECT {i} + 1"},
        "code": {"text": question, "test_list": [f"assert add({i}) == {i + 1}", "assert add(0) == 1"]},
    }.get(reward, {"prompt": question, "answer": str(i + 1)})


@pytest.mark.parametrize("name", NAMES)
def test_each_passes_check_and_trains_with_a_small_model(name, tmp_path):
    recipe, file = load_config(name), str(tmp_path / "rows.jsonl")
    rows = [row_for(recipe.reward[0].fn if recipe.reward else None, i) for i in range(20)]
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    swapped = {
        "model": tiny.save(tmp_path / "model", max_position_embeddings=8192),
        "data": {"train": file, "eval": dict.fromkeys(recipe.data.eval, file)},
    }
    if name == "sql":
        with closing(sqlite3.connect(database := tmp_path / "sums.sqlite")) as connection:
            connection.execute("CREATE TABLE sums (total int)")
        swapped["reward.database"] = str(database)
    if name == "guess":
        pytest.importorskip("gem")
    assert checking.check(load_config(recipe, swapped))["memory"]["total"] > 0
    small = {
        "rollout": {"prompts": 2, "max_tokens": 4},
        "cluster": None,
        "steps": 2,
        "output": tmp_path / "run",
    }
    run = train(load_config(recipe, swapped), **small)
    assert [row["lr"] for row in run.metrics] == [recipe.optim.lr] * 2
    assert ("mel/candidates" in run.metrics[0]) == name.startswith("mel")
    assert ("Not run at full size" in (RECIPES / f"{name}.yaml").read_text()) == name.startswith(
        ("rec", "mel")
    )


def test_a_file_comes_before_a_recipe_and_a_slip_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Did you mean rec-gsm8k"):
        load_config("rec-gsm")
    Path("rec-gsm8k").write_text("steps: 7")
    assert load_config("rec-gsm8k").steps == 7
