import dataclasses

import pytest
import scipy.stats
import tiny
import torch

from offbeat.errors import RunError
from offbeat.inference import graphs, make_sampler
from offbeat.inference.drawing import draw
from offbeat.inference.engine import Engine
from offbeat.inference.runner import Runner
from offbeat.models import kv_bytes_per_token
from offbeat.records import Request

PROMPTS = [[4, 5, 6], list(range(3, 43)), [4, 5, 9, 9], [7], [4, 5, 6]]
REQUESTS = [
    Request(ids, list(range(10 * i, 10 * i + 2 + i)), 10 + 4 * i, 0.8) for i, ids in enumerate(PROMPTS)
]
PATHS = pytest.mark.parametrize("path", ["auto", "plain"])


def sample(requests, kind="llama", path="auto", model=None):
    config = tiny.config(**{"speed.path": path})
    return make_sampler(tiny.policy_of(model or tiny.model(kind), speed=config.speed), config).sample(
        requests
    )


def engine(policy, cache_tokens, on_tokens=lambda _: None, **options):
    return Engine(
        policy, cache_tokens * kv_bytes_per_token(policy.architecture, policy.dtype), on_tokens, **options
    )


def tokens(groups):
    return [[sample.token_ids for sample in group] for group in groups]


@pytest.mark.parametrize("kind", tiny.KINDS)
@PATHS
def test_greedy_tokens_are_those_of_generate(kind, path):
    found, plain = sample([Request(ids, [0], 20, 0.0) for ids in PROMPTS], kind, path), tiny.model(kind)
    for ids, (one,) in zip(PROMPTS, found, strict=True):
        expected = plain.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0, len(ids) :]
        assert one.token_ids == expected.tolist()


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_both_samplers_draw_alike_and_report_the_models_logprobs(kind):
    found, plain = sample(REQUESTS, kind), tiny.model(kind)
    assert tokens(found) == tokens(sample(REQUESTS, kind, "plain"))
    for request, group in zip(REQUESTS, found, strict=True):
        for one in group:
            expected = tiny.reference_logprobs(plain, request.prompt_ids, one.token_ids, 0.8)
            assert one.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("cache_tokens", [1, 200, 450])
def test_a_small_cache_refills_and_changes_no_draw(cache_tokens):
    sizes = []
    found = engine(tiny.policy("gemma2"), cache_tokens, sizes.append).sample(REQUESTS)
    assert tokens(found) == tokens(sample(REQUESTS, "gemma2"))
    assert max(sizes) < sum(len(request.seeds) for request in REQUESTS)
    assert sum(sizes) == sum(len(one.token_ids) for group in found for one in group)  # no finished row stayed


def test_the_graph_runners_fixed_shapes_change_no_draw(monkeypatch):
    monkeypatch.setattr(graphs, "record", lambda step: step)  # all but the capture itself, which needs CUDA
    assert tokens(engine(tiny.policy("gemma2"), 450, graphs=True).sample(REQUESTS)) == tokens(
        sample(REQUESTS, "gemma2")
    )


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_frequencies_fit_the_softmax(kind):
    (group,) = sample([Request([4, 5, 6], list(range(6000)), 1, 1.3)], kind)
    counts = torch.tensor([one.token_ids[0] for one in group]).bincount(minlength=len(tiny.VOCABULARY))
    logits = tiny.model(kind)(torch.tensor([[4, 5, 6]])).logits[0, -1].detach().double()
    assert scipy.stats.chisquare(counts, 6000 * (logits / 1.3).softmax(0)).pvalue > 1e-3
    assert scipy.stats.chisquare(counts, 6000 * logits.softmax(0)).pvalue < 1e-3


def test_the_worked_draw_and_the_ends_of_the_cdf():
    token, logprob = draw(
        torch.tensor([[0.0, 1.0]] * 2), torch.tensor([0.5, 0.5]), torch.tensor([0.12, 0.119])
    )
    assert token.tolist() == [1, 0]
    assert logprob[0].item() == pytest.approx(-0.1269, abs=1e-4)
    impossible_ends = torch.tensor([[-torch.inf, 0, 0, -torch.inf]] * 2)
    assert draw(impossible_ends, torch.ones(2), torch.tensor([1e-16, 1.0]))[0].tolist() == [1, 2]


@PATHS
def test_ending(path):
    request = Request([4, 5, 6], [3], 6, 1.0)
    ((free,),) = sample([request], path=path)
    assert free.truncated and len(free.token_ids) == 6
    model = tiny.model()
    model.generation_config.eos_token_id = [tiny.END, free.token_ids[1]]
    for max_tokens in (6, 2):  # an end token in the last slot is no truncation
        ((ended,),) = sample([dataclasses.replace(request, max_tokens=max_tokens)], path="plain", model=model)
        assert (ended.token_ids, ended.truncated) == (free.token_ids[:2], False)
    ((ended,),) = sample([request], path=path, model=model)
    assert (ended.token_ids, ended.truncated) == (free.token_ids[:2], False)
    stop = tiny.tokenizer().decode(free.token_ids[2:4])
    ((stopped,),) = sample([dataclasses.replace(request, stop=(stop,))], path=path)
    assert (stopped.token_ids, stopped.truncated) == (free.token_ids[:4], False)


@PATHS
def test_the_models_sampling_defaults_do_not_leak_in(path):
    model = tiny.model()
    model.generation_config.update(
        do_sample=True, top_k=1, repetition_penalty=5.0, suppress_tokens=[9, 10, 11]
    )
    assert sample(REQUESTS, path=path, model=model) == sample(REQUESTS, path=path)
    assert model.generation_config.top_k == 1


def test_out_of_memory_halves_the_batch(monkeypatch, caplog):
    expected, decode = tokens(sample(REQUESTS)), Runner.decode

    def cramped(runner, table):
        if table.shape[1] > 5:
            torch.empty(2**60, dtype=torch.uint8)
        return decode(runner, table)

    monkeypatch.setattr(Runner, "decode", cramped)
    assert tokens(sample(REQUESTS)) == expected
    assert "halving the batch to 5 sequences" in caplog.text


def test_broken_logits_stop_the_run():
    policy = tiny.policy()
    policy.model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        engine(policy, 1000).sample(REQUESTS)
