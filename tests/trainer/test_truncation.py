"""`top_k`, `top_p` and `min_p`: the sampler and the learner normalise over the same candidates."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from runs_support import train

from offbeat.inference import generate
from offbeat.inference.sampling import sample_truncated
from offbeat.samples import Request, TrainSample, Truncation


@pytest.mark.parametrize("rule", [Truncation(2), Truncation(9, top_p=0.7), Truncation(9, min_p=0.5)])
def test_the_worked_example(rule):
    logits, ones = torch.tensor([[0.2, 0.5, 0.3]] * 2).log(), np.ones(2, np.float32)
    tokens, logprobs, candidates = sample_truncated(logits, ones, np.float32([0.6, 1]), rule)
    assert (tokens.tolist(), candidates) == ([1, 2], [[1, 2]] * 2)
    assert logprobs.tolist() == pytest.approx([math.log(0.625), math.log(0.375)])


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_engines_agree_with_the_models_own_logits_when_rules_share_a_step(path):
    model, rules = tiny.model(), [Truncation(3), None, Truncation(top_p=0.01), Truncation(8, 0.8, 0.3)]
    requests = [Request([4, 5, 6], [0, 1], 6, 0.7, truncation=rule) for rule in rules]
    top, whole, greedy, mixed = generate(tiny.engine(model, speed={"path": path}), requests)
    for sample in top + mixed:
        logits = model(torch.tensor([[4, 5, 6, *sample.token_ids]])).logits[0, 2:-1] / 0.7
        for row, token, logprob, kept in zip(
            logits, sample.token_ids, sample.logprobs, sample.candidates, strict=True
        ):
            assert kept == row.topk(len(kept)).indices.tolist()
            assert logprob == pytest.approx((row[token] - row[kept].logsumexp(0)).item(), abs=1e-4)
    assert {len(kept) for kept in top[0].candidates} == {3} and whole[0].candidates is None
    assert greedy[0] == greedy[1] and set(greedy[0].logprobs) == {0}


def test_the_gradient_is_that_of_the_renormalised_logprob_beside_a_sample_with_no_candidates():
    plain, learner = tiny.model(), tiny.learner()
    logits = plain(torch.tensor([[9, 8, 7]])).logits[0, 1:]
    truncated = (
        logits[0, 7] - logits[0, [7, 3]].logsumexp(0) + logits[1, 6] - logits[1, [4, 5, 6]].logsumexp(0)
    )
    (-truncated - tiny.reference_logprobs(plain, [3], [4]).sum()).backward()
    learner.accumulate(
        [
            TrainSample([9, 8], [7, 6], weight=1, loss="nll", candidates=[[7, 3], [4, 5, 6]]),
            TrainSample([3], [4], weight=1, loss="nll"),
        ]
    )
    for name, weight in plain.named_parameters():
        torch.testing.assert_close(learner.policy.parameters[name].grad, weight.grad, atol=1e-4, rtol=1e-4)


class Game:
    def reset(self, seed):
        return "go", {}

    def step(self, action):
        return "on", float(action < "h"), False, False, {}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "bfloat16"},
        {"gym": Game, "reward": None, "rollout": {"max_tokens": 99, "turn_tokens": 3, "max_turns": 2}},
    ],
    ids=["fp32", "bf16", "turns"],
)
def test_the_ratio_is_one_on_policy_and_a_rollout_file_keeps_the_candidates(settings, tmp_path, changes):
    run = train(settings, steps=1, **changes, **{"rollout.top_p": 0.5, "log.kl_share": 1})
    assert (
        run.metrics[0]["sampler_gap"] < (0.05 if "dtype" in changes else 1e-4)
        and run.metrics[0]["grad_norm"] > 0
    )
    again = train(
        settings, steps=1, **changes, output=str(tmp_path / "again"), **{"data.rollouts": str(run.path)}
    )
    assert again.metrics[0]["grad_norm"] == pytest.approx(run.metrics[0]["grad_norm"], rel=1e-5)


def test_rollouts_of_format_version_4_are_trained_on(tmp_path):
    stored = Path(__file__).parent.parent / "stored"
    file = shutil.copy(stored / "v4/candidates.jsonl", tmp_path)
    settings = {
        "model": stored / "v1/model",
        "data": {"rollouts": file},
        "rollout": {"prompts": 1},
        "dtype": "float32",
    }
    run = train(settings, steps=1, output=str(tmp_path / "run"))
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    assert [row["candidates"] for row in run.rollouts()] == [row["candidates"] for row in rows]
    assert run.metrics[0]["sampler_gap"] < 1e-4
