"""Each of today's families trains on the tuned path, with the numbers of its own forward pass."""

import json

import families
import pytest
import tiny
import torch
from runs_support import assert_same_run, relative_error, train, weights

from offbeat.commands.export import export
from offbeat.inference import generate
from offbeat.inference.blocks import BLOCK
from offbeat.models.memory import kv_bytes_per_token
from offbeat.models.recurrent_layers import state_bytes
from offbeat.models.self_check import fixed_experts
from offbeat.samples import Request, TrainSample
from offbeat.trainer import launch

PROMPT = [3 + 7 * i % 40 for i in range(70)]
# A group that branches twice, a prompt that shares only its start, and a stranger.
PAIRS = [
    (PROMPT, [5, 6, 7, 8]),
    (PROMPT, [5, 6, 9]),
    (PROMPT, [10] * 9),
    (PROMPT[:9], [4, 4]),
    ([44], [8, 9, 3]),
]


def by_place(completions, **columns):
    return [index % 2 for index in range(len(completions))]


def gradient_error(kind, dtype, **settings):
    """Compare the learner's gradient with that of each sequence alone, through the model's own code."""
    learner, plain = (
        tiny.learner_of(families.model(kind), dtype=dtype, speed={"path": path}, **settings)
        for path in ("auto", "plain")
    )
    assert learner.policy.tuned
    with fixed_experts(learner.policy.model, plain.policy.model):
        learner.accumulate([TrainSample(*pair, weight=1.0, loss="nll") for pair in PAIRS])
        plain.policy.zero_gradients()
        for pair in PAIRS:
            with plain.policy.model.autocast():
                (-tiny.reference_logprobs(plain.policy.model.module, *pair).float().sum()).backward()
    sides = ({name: p.grad for name, p in one.policy.parameters.items()} for one in (learner, plain))
    return relative_error(*sides)


@torch.no_grad()
def gaps(model, rows):
    found = [tiny.reference_logprobs(model, row["prompt_ids"], row["token_ids"]) for row in rows]
    return (torch.cat(found) - torch.tensor([value for row in rows for value in row["logprobs"]])).abs()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("kind", families.FAMILIES)
def test_a_family_is_tuned_right_resumable_and_exported_as_it_came(
    settings, tmp_path, kind, dtype, tolerance
):
    settings |= {
        "model": families.save(tmp_path / kind, kind),
        "dtype": dtype,
        "steps": 2,
        "reward": by_place,
    }
    settings["rollout"] = {"prompts": 2, "group_size": 3, "max_tokens": 5}
    run, original = train(settings), families.model(kind)
    assert json.loads((run.path / "run.json").read_text())["speed_path"] == "tuned"
    assert all(row["sampler_gap"] < tolerance and row["grad_norm"] > 0 for row in run.metrics)
    assert gaps(original, [row for row in run.rollouts() if row["step"] == 0]).mean() < tolerance
    assert gradient_error(kind, dtype) < 3 * tolerance  # in bf16 either side may be 0.1 from the truth

    halted = train(settings, steps=1, output=tmp_path / "halted")
    export(halted, tmp_path / "export")
    assert json.loads((tmp_path / "export/config.json").read_text())["model_type"] == kind
    exported, report = type(original).from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    trained = weights(halted)
    torch.testing.assert_close({name: exported.get_parameter(name).data for name in trained}, trained)
    assert gaps(exported, [row for row in run.rollouts() if row["step"] == 1]).mean() < tolerance
    assert_same_run(launch.resume(halted.path, {"steps": 2, "reward": by_place}), run)


@pytest.mark.parametrize("kind", ["qwen3_5", "lfm2", "gemma4", "deepseek_v3"])
def test_the_caches_budget_counts_what_it_holds(kind):
    engine = tiny.engine(families.model(kind))
    generate(engine, [Request([4, 5], [0], 1, 1.0)])
    cache, states, architecture = engine.runner.cache, engine.runner.states, engine.model.architecture
    block = sum(part[0].nbytes for both in cache.layers.values() for part in both)
    assert block == BLOCK * kv_bytes_per_token(architecture, torch.float32)
    assert sum(part[0].nbytes for part in states._states.values()) == state_bytes(architecture)


@pytest.mark.parametrize(
    ("kind", "kernels"), [("lfm2", True), ("qwen3_5", False), ("gpt_oss", False), ("gemma4", False)]
)
def test_with_adapters_recomputed_layers_and_a_reference_model(
    settings, tmp_path, monkeypatch, kind, kernels
):
    if not kernels:  # as on a GPU
        monkeypatch.setattr("offbeat.kernels._load", lambda: None)
    optim = {"lr": 1e-2, "gradient_checkpointing": True}
    assert gradient_error(kind, "float32", optim=optim) < 1e-4
    changes = {"lora": {"rank": 2}, "optim": optim, "algorithm": {"name": "grpo", "kl_coef": 0.1}, "steps": 2}
    run = train(settings, model=families.save(tmp_path / kind, kind), **changes)
    assert json.loads((run.path / "run.json").read_text())["speed_path"] == "tuned"
    assert all(row["sampler_gap"] < 1e-4 and row["grad_norm"] > 0 for row in run.metrics)
    assert run.metrics[0]["kl"] < 1e-6 < run.metrics[1]["kl"]
