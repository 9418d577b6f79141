"""Rollout files, ours and other people's."""

import pytest

from offbeat.data import read_rollouts, write_rows
from offbeat.errors import InputError

OURS = {"format_version": 1, "step": 0, "version": 0, "group": 0, "prompt": "Q?", "answer": "7"} | {
    "completion": " 7",
    "reward": 1,
    "prompt_ids": [1, 2],
    "token_ids": [3, 4],
    "logprobs": [-0.5, 0],
    "truncated": False,
}


def test_a_runs_rollouts_group_by_step_and_group(tmp_path):
    write_rows([OURS, OURS | {"group": 1}, OURS | {"reward": None}], tmp_path / "rollouts/000000.jsonl")
    write_rows([OURS | {"step": 1}], tmp_path / "rollouts/000001.jsonl")
    groups = read_rollouts(str(tmp_path / "rollouts"))
    assert [[done["reward"] for done in group.completions] for group in groups] == [[1, None], [1], [1]]
    assert (groups[0].problem.prompt, groups[0].problem.answer, groups[0].prompt_ids) == ("Q?", "7", [1, 2])
    expected = {key: OURS[key] for key in ("completion", "reward", "token_ids", "logprobs", "truncated")}
    assert groups[0].completions[0].items() >= (expected | {"origin": "000000.jsonl line 1"}).items()
    assert read_rollouts(str(tmp_path)) == groups


def test_other_files_group_by_prompt(tmp_path):
    (tmp_path / "a.csv").write_text("Prompt;Completion;Reward\na;007;1\nb;y;\na;;0.5\n")
    groups = read_rollouts(str(tmp_path / "a.csv"))
    assert [[(done["completion"], done["reward"]) for done in group.completions] for group in groups] == [
        [("007", 1), ("", 0.5)],
        [("y", None)],
    ]
    assert groups[0].prompt_ids is groups[0].completions[0]["logprobs"] is None


def test_completion_may_be_a_message_but_text_stays_text(tmp_path):
    looks_like_one = '[{"role": "user", "content": "x"}]'
    row = {"prompt": [{"role": "user", "content": "Q?"}], "reward": 0}
    replies = [[{"role": "assistant", "content": "7"}], looks_like_one]
    write_rows([row | {"completion": reply} for reply in replies], tmp_path / "a.jsonl")
    (group,) = read_rollouts(str(tmp_path / "a.jsonl"))
    assert [done["completion"] for done in group.completions] == ["7", looks_like_one]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (OURS | {"format_version": 99}, "format_version 99"),
        (OURS | {"reward": float("nan")}, "reward is nan"),
        (OURS | {"reward": "good"}, "reward is 'good'"),
        (OURS | {"logprobs": [-1.0]}, "1 logprobs for 2 token_ids"),
        (OURS | {"logprobs": [0.3, 0.9]}, "none above 0"),
        (OURS | {"logprobs": [-1.0, float("-inf")]}, "finite numbers"),
        (OURS | {"token_ids": [3, -100]}, "token_ids is"),
        (OURS | {"truncated": "maybe"}, "truncated is"),
        (OURS | {"completion": None}, "completion is None"),
        (OURS | {"prompt": "Other?"}, "prompt or prompt_ids differ"),
        ({"prompt": "a", "completion": "b"}, "has no reward"),
    ],
)
def test_bad_row_is_named(tmp_path, row, message):
    write_rows([OURS, row], tmp_path / "a.jsonl")
    with pytest.raises(InputError, match=f"a.jsonl line 2.*{message}"):
        read_rollouts(str(tmp_path / "a.jsonl"))
