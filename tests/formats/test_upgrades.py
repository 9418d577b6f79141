"""What earlier releases stored reads as it did there, and what is stored today reads back whole."""

import json
from pathlib import Path

import pytest

from offbeat.config import load_config
from offbeat.data import write_rows
from offbeat.formats.batches import from_line, to_line
from offbeat.formats.lines import rollout_lines
from offbeat.inputs.reading import data_hash
from offbeat.runs.files import read_lines, to_json

STORED = Path(__file__).parents[1] / "stored"
WAITING = sorted(STORED.glob("**/checkpoints/*/queue/*.jsonl"))
OLD = [file for file in WAITING if next(read_lines(file)).get("format_version", 1) < 6]


def plain(value):
    return json.loads(to_json(value))


def named(file):
    return str(file.relative_to(STORED))


@pytest.mark.parametrize("file", OLD, ids=named)
def test_an_old_waiting_batch_loses_nothing(file):
    (old,) = read_lines(file)
    batch = from_line(old, Path("pictures"))
    assert (batch.step, batch.version, batch.metrics) == (old["step"], old["version"], old["metrics"])
    assert batch.extras["lessons"] == old["lessons"]
    before = [(group["prompt"], one) for group in old["groups"] for one in group["completions"]]
    for (prompt, one), line in zip(before, rollout_lines(batch), strict=True):
        episode, problem = one.get("transcript") or {}, prompt["problem"]
        expected = {key: cell for key, cell in one["sample"].items() if cell is not None}
        expected |= {
            key: episode[key] for key in episode.keys() & {"messages", "turns", "stop_reason", "spans"}
        }
        expected |= {"completion": one["text"], "reward": one["score"]["reward"], "answer": problem["answer"]}
        expected |= {
            "prompt": (episode or problem)["prompt"],
            "prompt_ids": episode.get("prompt_ids", prompt["ids"]),
        }
        assert plain({key: line[key] for key in expected}) == expected
        assert [x.path for x in line.get("images", ())] == [
            f"pictures/{x['path']}" for x in problem.get("images", ())
        ]


@pytest.mark.parametrize("file", WAITING, ids=named)
def test_a_batch_is_written_in_the_newest_version_and_reads_back(file):
    batch = from_line(*read_lines(file), Path("pictures"))
    assert (line := plain(to_line(batch)))["format_version"] == 6
    assert from_line(line, Path("pictures")) == batch


@pytest.mark.parametrize(
    ("path", "recorded"),
    [
        ("v1/run", "a646e880046afb0a"),
        ("v2/episodes/game", "dcf54b8d73814079"),
        ("v3/pictures/looking", "c64a1e6c16d4e8a6"),
        ("v4/candidates.jsonl", "3c7e3d44768f5ad2"),
        ("v5/adapting", "dca4774205476d96"),
    ],
)
def test_rollouts_keep_the_hash_that_stored_runs_recorded_for_them(path, recorded):
    """A run that trains on a rollout file resumes only while the file gives this hash."""
    assert data_hash(load_config({"data.rollouts": str(STORED / path)})).startswith(recorded)


def test_so_do_episodes_of_several_sequences_or_of_none(tmp_path):
    line = next(read_lines(STORED / "v2/episodes/game/rollouts/000000.jsonl"))
    other = {"prompt_ids": [4, 5], "token_ids": [6, 7], "logprobs": [-0.5, 0], "loss_mask": [1, 0]}
    other |= {"candidates": [[6, 2], []], "likeliest": [[[6, -0.5]], []]}
    broken = {"prompt_ids": [], "token_ids": [], "logprobs": [], "loss_mask": [], "turns": 0}
    write_rows([line | {"other_rows": [other]}, line | broken], file := tmp_path / "a.jsonl")
    assert data_hash(load_config({"data.rollouts": str(file)})).startswith("21520aacfa37efbc")
