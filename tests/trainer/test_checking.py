"""`offbeat check` shows what a run would see, and warns of what would spoil it."""

import json
import sys

import pytest
import tiny
import torch
from transformers import AutoTokenizer, LlamaConfig

from offbeat.commands.check import check, describe
from offbeat.config import load_config
from offbeat.data import write_rows
from offbeat.errors import InputError
from offbeat.models.memory import kv_bytes_per_token
from offbeat.trainer import launch

ROWS = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(10)]


def report_on(**settings):
    return check(load_config(settings))


def test_clean_data_without_a_model():
    report = report_on(data={"train": ROWS, "holdout": 0.2})
    assert report["problems"] == [{"prompt": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(10)]
    assert report["counts"] == {"data.train": 9, "eval set holdout": 1}
    assert report["warnings"] == []
    assert "No model is set" in describe(report)


@pytest.mark.parametrize(
    ("extra", "warning"),
    [
        (ROWS[2], "1 of 11 problems repeat an earlier prompt (first: row 11 repeats row 3)"),
        (ROWS[2] | {"answer": 9}, "clashing answers: 1 (first: '3' in row 3, but '9' in row 11)"),
        ({"question": "Held out?", "answer": 1}, "Left out 1 training problems that are also in an eval"),
        ({"question": "a", "answer": ""}, "no gold answer, and will be left out of training (first: row 11)"),
        ({"question": "a", "answer": "billing"}, "does not suit reward=math (first: 'billing' in row 11)"),
    ],
)
def test_warnings_name_the_row(extra, warning):
    held_out = [{"prompt": [{"role": "user", "content": "Held out?"}], "answer": 1}]
    assert warning in describe(report_on(data={"train": [*ROWS, extra], "eval": held_out}))


def test_own_reward_needs_no_gold_and_holdout_is_suggested():
    report = report_on(
        data={"train": [{"prompt": "a"}]}, reward=lambda completions, **_: [0] * len(completions)
    )
    (warning,) = report["warnings"]
    assert "data.holdout=0.1" in warning


def test_model_parts_need_no_weights(tmp_path):
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaConfig(max_position_embeddings=72, **sizes).save_pretrained(tmp_path)
    rows = [*ROWS, {"question": "word " * 200, "answer": 1}]
    report = report_on(model=str(tmp_path), data={"train": rows}, rollout={"max_tokens": 8})
    assert report["example"]["rendered"].endswith("What is 0 + 1?<|im_end|>\n<|im_start|>assistant\n")
    assert (report["prompt_limit"], report["tokens"]["data.train"]["too_long"]) == (64, 1)
    assert report["memory"]["total"] > 0
    assert json.loads(json.dumps(report)) == report
    assert "will be left out (first: row 11)" in describe(report)


def test_rollout_file(tmp_path):
    rows = [
        {"prompt": p, "completion": "x", "reward": r} for p, r in [("a", 0), ("a", 1), ("b", 1), ("b", 1)]
    ]
    write_rows(rows, tmp_path / "rollouts.jsonl")
    text = describe(report_on(data={"rollouts": str(tmp_path / "rollouts.jsonl")}))
    assert "2 groups, 4 completions" in text
    assert "1 of 2 groups have no two different rewards" in text
    assert "4 of 4 completions have no logprobs" in text


def test_escape_codes_in_rows_do_not_reach_the_terminal():
    text = describe(report_on(data={"train": [{"prompt": "a\x1b[2Jb", "answer": 1}]}))
    assert "\x1b" not in text and r"a\x1b[2Jb" in text


def test_nothing_to_check():
    with pytest.raises(InputError, match=r"data\.train"):
        report_on()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm.mask": "broken.py:band"}, "importing .*broken.py failed"),
        ({"mel.prompts": "prompts.yaml"}, "needs the field"),
        ({"mel.analyst": "./nowhere"}, "no folder ./nowhere"),
        ({"log.trackers": ["wandb"]}, r"offbeat\[wandb\]"),
        ({"reward": "math", "data.train": [{"prompt": "a"}]}, "needs gold answers"),
        ({"output": "."}, "not an empty folder"),
        ({"data.rollouts": "rollouts.jsonl"}, "another tokenizer"),
        ({"device": "mps"}, "no such device"),
        ({"cluster.address": "no-port"}, "must be local, auto or host:port"),
        ({"data.train": [{"prompt": "a " * 9000}]}, "every prompt is longer"),
        ({"algorithm.options.x": object()}, "Use plain numbers"),
    ],
)
def test_check_refuses_what_train_refuses(settings, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    (tmp_path / "broken.py").write_text("def band(:")
    (tmp_path / "prompts.yaml").write_text("replay: '{question}'")
    row = {"prompt": "a", "completion": "b", "reward": 1, "token_ids": [10**6], "logprobs": [-1.0]}
    write_rows([row], tmp_path / "rollouts.jsonl")
    for job in (check, launch.start):
        with pytest.raises(InputError, match=message):
            job(load_config(settings, change))


def test_check_without_a_model_still_loads_the_method():
    with pytest.raises(InputError, match=r"no file missing\.py"):
        report_on(data={"train": ROWS}, algorithm={"mask": "missing.py:band"})


def test_lora_targets_that_the_model_lacks_are_refused(settings):
    check(load_config(settings, {"lora.targets": ["q_proj"]}))
    with pytest.raises(InputError, match=r"lora\.targets .* It has .*q_proj"):
        check(load_config(settings, {"lora.targets": ["c_attn"]}))


def test_a_model_whose_layers_differ_in_size_has_a_memory_estimate():
    shape = {"head_dim": 8, "global_head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
    architecture = tiny.model("gemma4_text", **shape, hidden_size_per_layer_input=0).config
    assert kv_bytes_per_token(architecture, torch.float32) == 2 * 2 * (8 + 16) * 4
