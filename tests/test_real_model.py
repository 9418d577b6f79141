"""The tuned path against plain transformers, on SmolLM2-135M-Instruct in fp32."""

import pytest
import scipy.stats
import tiny
import torch
import transformers

from offbeat.algorithms import Method
from offbeat.data import encode_prompt
from offbeat.inference import make_sampler
from offbeat.inference.self_check import choose_path
from offbeat.learner import Learner
from offbeat.models import load_policy, load_tokenizer
from offbeat.records import Problem, Request, TrainSample

CONFIG = tiny.config(model=tiny.SMOL, algorithm="reinforce")


@pytest.fixture(scope="module")
def policy():
    policy = load_policy(CONFIG, load_tokenizer(CONFIG))
    choose_path(policy, CONFIG)
    assert policy.tuned
    return policy


@pytest.fixture(scope="module")
def plain():
    return transformers.AutoModelForCausalLM.from_pretrained(
        tiny.SMOL, dtype=torch.float32, attn_implementation="eager"
    )


@pytest.fixture(scope="module")
def prompts(policy):
    return [
        encode_prompt(Problem(text), policy.tokenizer, CONFIG.data)
        for text in ("What is 34 + 8?", "Name a fruit.")
    ]


def test_greedy_tokens(policy, plain, prompts):
    found = make_sampler(policy, CONFIG).sample([Request(ids, [0], 10, 0.0) for ids in prompts])
    for ids, (sample,) in zip(prompts, found, strict=True):
        expected = plain.generate(torch.tensor([ids]), max_new_tokens=10, do_sample=False)
        assert sample.token_ids == expected[0, len(ids) :].tolist()


def test_logprobs_and_gradient(policy, plain, prompts):
    groups = make_sampler(policy, CONFIG).sample([Request(ids, [1, 2], 8, 1.0) for ids in prompts])
    targets = [
        TrainSample(ids, sample.token_ids, sample.logprobs, advantage, 1 / 32)
        for ids, group in zip(prompts, groups, strict=True)
        for sample, advantage in zip(group, (0.5, -0.5), strict=True)
    ]
    exact = [tiny.reference_logprobs(plain, target.prompt_ids, target.token_ids) for target in targets]
    sum(
        -t.advantage * t.scale * logprobs.sum() for t, logprobs in zip(targets, exact, strict=True)
    ).backward()
    learner = Learner(policy, Method(CONFIG.algorithm), CONFIG)
    for learner.max_tokens in (50, 1000):
        update = learner.accumulate(targets)
        for target, learned, expected in zip(targets, update.logprobs, exact, strict=True):
            assert target.old_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert learned == pytest.approx(expected.tolist(), abs=1e-4)
        errors = [
            ours.grad - theirs.grad
            for ours, theirs in zip(policy.parameters.values(), plain.parameters(), strict=True)
        ]
        norm = torch.nn.utils.get_total_norm
        assert norm(errors) / norm([parameter.grad for parameter in plain.parameters()]) < 1e-5


def test_frequencies_fit_the_softmax(policy, plain, prompts):
    (group,) = make_sampler(policy, CONFIG).sample([Request(prompts[1], list(range(1500)), 1, 1.0)])
    with torch.no_grad():
        top = plain(torch.tensor([prompts[1]])).logits[0, -1].double().softmax(0).topk(8)
    counts = [sum(sample.token_ids == [token] for sample in group) for token in top.indices.tolist()]
    expected = [*top.values.tolist(), 1 - top.values.sum().item()]
    assert scipy.stats.chisquare([*counts, 1500 - sum(counts)], [1500 * p for p in expected]).pvalue > 1e-3
