"""The tuned path in fp32 against plain transformers, on SmolLM2-135M-Instruct."""

import functools

import pytest
import scipy.stats
import tiny
import torch
import transformers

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
def plain():
    """In float64, since transformers' own fp32 gradient is 2e-5 from the true one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float64)
    for norm in model.modules():
        if hasattr(norm, "variance_epsilon"):  # its own code narrows to fp32
            options = {
                "normalized_shape": norm.weight.shape,
                "weight": norm.weight,
                "eps": norm.variance_epsilon,
            }
            norm.forward = functools.partial(torch.nn.functional.rms_norm, **options)
    return model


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


def test_logprobs_and_gradient(learner, engine, plain, prompts):
    groups = generate(engine, [Request(ids, [1, 2], 8, 1.0) for ids in prompts])
    targets = [
        TrainSample(ids, sample.token_ids, sample.logprobs, advantage, 1 / 32)
        for ids, group in zip(prompts, groups, strict=True)
        for sample, advantage in zip(group, (0.5, -0.5), strict=True)
    ]
    exact = [tiny.reference_logprobs(plain, target.prompt_ids, target.token_ids) for target in targets]
    sum(
        -t.advantage * t.weight * logprobs.sum() for t, logprobs in zip(targets, exact, strict=True)
    ).backward()
    for learner.max_tokens in (50, 1000):
        update = learner.accumulate(targets)
        for target, learned, expected in zip(targets, update.logprobs, exact, strict=True):
            assert target.old_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert learned == pytest.approx(expected.tolist(), abs=1e-4)
        errors = [
            ours.grad - theirs.grad
            for ours, theirs in zip(learner.policy.parameters.values(), plain.parameters(), strict=True)
        ]
        norm = torch.nn.utils.get_total_norm
        assert norm(errors) / norm([parameter.grad for parameter in plain.parameters()]) < 1e-5


def test_frequencies_fit_the_softmax(engine, plain, prompts):
    (group,) = generate(engine, [Request(prompts[1], list(range(1500)), 1, 1.0)])
    with torch.no_grad():
        top = plain(torch.tensor([prompts[1]])).logits[0, -1].double().softmax(0).topk(8)
    counts = [sum(sample.token_ids == [token] for sample in group) for token in top.indices.tolist()]
    expected = [*top.values.tolist(), 1 - top.values.sum().item()]
    assert scipy.stats.chisquare([*counts, 1500 - sum(counts)], [1500 * p for p in expected]).pvalue > 1e-3
