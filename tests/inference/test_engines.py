import copy
import dataclasses

import pytest
import scipy.stats
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.errors import RunError
from offbeat.inference import generate
from offbeat.inference.blocks import BLOCK
from offbeat.inference.runner import ModelRunner
from offbeat.inference.sampling import draw
from offbeat.samples import Request

PROMPTS = [[4, 5, 6], list(range(3, 43)), [4, 5, 9, 9], [7], [4, 5, 6]]
REQUESTS = [
    Request(ids, list(range(10 * i, 10 * i + 2 + i)), 10 + 4 * i, 0.8) for i, ids in enumerate(PROMPTS)
]
PATHS = pytest.mark.parametrize("path", ["auto", "plain"])


def sample(requests, kind="llama", path="auto", model=None):
    engine = tiny.engine(model or tiny.model(kind), speed={"path": path})
    assert engine.tuned == (path == "auto")
    return generate(engine, requests)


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


@pytest.mark.parametrize("blocks", [1, 4, 14])
def test_a_small_cache_refills_and_changes_no_draw(blocks):
    sizes = []
    engine = tiny.engine(tiny.model("gemma2"), sizes.append)
    engine.scheduler.blocks.capacity, sizes[:] = blocks, []
    found = generate(engine, REQUESTS)
    assert tokens(found) == tokens(sample(REQUESTS, "gemma2"))
    assert max(sizes) < sum(len(request.seeds) for request in REQUESTS)
    assert sum(sizes) == sum(len(one.token_ids) for group in found for one in group)  # no finished row stayed


@pytest.fixture(scope="module")
def engines():
    model = tiny.model(eos_token_id=None)
    return tiny.engine(model), tiny.engine(model)


ARRIVALS = st.tuples(
    st.integers(0, 6), st.integers(0, 100), st.integers(1, 40), st.integers(1, 4), st.integers(1, 70)
)


@settings(max_examples=25)
@given(st.lists(ARRIVALS, min_size=1, max_size=5), st.integers(1, 30), st.sampled_from([7, BLOCK, 2048]))
def test_no_arrival_time_batch_or_cache_size_changes_a_draw_or_leaks_a_block(
    engines, arrivals, blocks, chunk
):
    engine, alone = engines
    engine.sleep()
    engine.scheduler.blocks.capacity, engine.scheduler.max_prefill = blocks, chunk
    requests, found = [], {}
    for key, (wait, shared, own, seeds, max_tokens) in enumerate(arrivals):
        prompt = [3 + i % 29 for i in range(shared)] + [4 + own % 3] * own
        requests.append(Request(prompt, [10 * key + i for i in range(seeds)], max_tokens, 1.0))
        engine.add(key, requests[-1])
        for _ in range(wait):
            found |= engine.step()
    while len(found) < len(requests):
        found |= engine.step()
    manager = engine.scheduler.blocks
    assert not manager.references.any() and manager.available == manager.capacity
    assert manager.size <= max(blocks, *(-(-(len(r.prompt_ids) + r.max_tokens) // BLOCK) for r in requests))
    for key, request in enumerate(requests):
        alone.sleep()
        for ours, theirs in zip(found[key], generate(alone, [request])[0], strict=True):
            assert ours.token_ids == theirs.token_ids
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_a_shared_prefix_is_computed_once_and_never_outlives_its_weights(monkeypatch):
    engine, computed, forward = tiny.engine(tiny.model()), [], ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda *given: computed.append(len(given[1].ids)) or forward(*given)
    )
    system = [3 + i % 31 for i in range(3 * BLOCK)]
    requests = [Request([*system, 5 + i, 6], [0, 1, 2], 1, 1.0) for i in range(4)]
    generate(engine, requests)
    assert computed == [3 * BLOCK + 4 * 2]
    generate(engine, requests[:1])
    assert computed[1:] == [2]

    newer = tiny.model()
    engine.load_weights((name, weight.data.mul_(1.2)) for name, weight in newer.named_parameters())
    for one in generate(engine, requests[:1])[0]:
        expected = tiny.reference_logprobs(newer, requests[0].prompt_ids, one.token_ids)
        assert one.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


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
        ((ended,),) = sample(
            [dataclasses.replace(request, max_tokens=max_tokens)], path=path, model=copy.deepcopy(model)
        )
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
    expected, forward = tokens(sample(REQUESTS)), ModelRunner.forward

    def cramped(runner, step, *sizes):
        if len(step.counts) > 5:
            torch.empty(2**60, dtype=torch.uint8)
        return forward(runner, step, *sizes)

    monkeypatch.setattr(ModelRunner, "forward", cramped)
    assert tokens(sample(REQUESTS)) == expected
    assert "Out of memory while sampling; halving the batch" in caplog.text


@PATHS
def test_broken_logits_stop_the_run(path):
    engine = tiny.engine(tiny.model(), speed={"path": path})
    engine.load_weights([("lm_head.weight", torch.full((len(tiny.VOCABULARY), 32), torch.nan))])
    with pytest.raises(RunError, match="not finite"):
        generate(engine, REQUESTS)


def test_the_plain_engine_batches_requests_that_differ_only_in_their_seeds():
    sizes = []
    engine = tiny.engine(tiny.model(), sizes.append, speed={"path": "plain"})
    requests = [Request([4, 5, 6], [seed], 6, 0.8, cache_key=seed) for seed in range(3)]
    requests.insert(1, dataclasses.replace(requests[0], temperature=1.5))
    sizes.clear()
    for key, request in enumerate(requests):
        engine.add(key, request)
    first = engine.step()
    assert list(first) == [0, 2, 3] and sizes[0] == 3
    found = first | engine.step()
    assert tokens(found[key] for key in range(4)) == tokens(sample(requests))
