"""The tuned path in fp32 against plain transformers, on SmolLM2-135M-Instruct."""

import pytest
import scipy.stats
import tiny
import torch
import transformers
from rounding import distance, in_float64, plain_gradient

from offbeat.config import ModelSettings, SamplerSettings
from offbeat.data import encode_prompt
from offbeat.inference import generate, load_sampler
from offbeat.models import load_model, load_tokenizer
from offbeat.records import Problem
from offbeat.samples import Request, TrainSample

CONFIG = tiny.config(model=tiny.SMOL, algorithm="reinforce")
MODEL = ModelSettings.of(CONFIG)


@pytest.fixture(scope="module")
def learner():
    return tiny.Learner(load_model(MODEL, load_tokenizer(MODEL)), CONFIG)


@pytest.fixture(scope="module")
def engine(learner):
    engine = load_sampler(learner.policy.model, SamplerSettings.of(CONFIG))
    assert engine.tuned and learner.tune()
    return engine


@pytest.fixture(scope="module")
def narrow():
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)


@pytest.fixture(scope="module")
def plain(narrow):
    return in_float64(narrow)


@pytest.fixture(scope="module")
def prompts():
    return [
        encode_prompt(Problem(text), load_tokenizer(MODEL), CONFIG.data)
        for text in ("What is 34 + 8?", "Name a fruit.")
    ]


def test_greedy_tokens(engine, plain, prompts):
    found = generate(engine, [Request(ids, [0], 10, 0.0) for ids in prompts])
    for ids, (sample,) in zip(prompts, found, strict=True):
        expected = plain.generate(torch.tensor([ids]), max_new_tokens=10, do_sample=False)
        assert sample.token_ids == expected[0, len(ids) :].tolist()


def test_logprobs_and_gradient(learner, engine, narrow, plain, prompts):
    groups = generate(engine, [Request(ids, [1, 2], 8, 1.0) for ids in prompts])
    targets = [
        TrainSample(ids, sample.token_ids, sample.logprobs, advantage, 1 / 32)
        for ids, group in zip(prompts, groups, strict=True)
        for sample, advantage in zip(group, (0.5, -0.5), strict=True)
    ]
    gradient, exact = plain_gradient(plain, targets)
    bound = 3 * distance(plain_gradient(narrow, targets)[0], gradient)  # transformers' own is about 2e-5 off
    for learner.max_tokens in (50, 1000):
        update = learner.accumulate(targets)
        for target, learned, expected in zip(targets, update.logprobs, exact, strict=True):
            assert target.old_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert learned == pytest.approx(expected.tolist(), abs=1e-4)
        assert distance([ours.grad for ours in learner.policy.parameters.values()], gradient) < bound < 1e-3


def test_frequencies_fit_the_softmax(engine, plain, prompts):
    (group,) = generate(engine, [Request(prompts[1], list(range(1500)), 1, 1.0)])
    with torch.no_grad():
        top = plain(torch.tensor([prompts[1]])).logits[0, -1].double().softmax(0).topk(8)
    counts = [sum(sample.token_ids == [token] for sample in group) for token in top.indices.tolist()]
    expected = [*top.values.tolist(), 1 - top.values.sum().item()]
    assert scipy.stats.chisquare([*counts, 1500 - sum(counts)], [1500 * p for p in expected]).pvalue > 1e-3
