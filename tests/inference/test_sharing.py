"""Sequences that agree share a row, and each still gets what it would get alone."""

import copy
import dataclasses
import functools

import families
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.inference import generate
from offbeat.inference.sampling import draw, surely_drawn
from offbeat.inference.scheduler import Scheduler
from offbeat.samples import Request, Truncation

PROMPT = [3 + i % 31 for i in range(27)]
COLD = 0.12  # at this temperature a tiny model's sequences agree for several tokens, and then part
KINDS = pytest.mark.parametrize("kind", ["attention", "recurrent"])


@functools.cache
def model(kind):
    pattern = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    pattern["initializer_range"] = 0.15
    return tiny.model() if kind == "attention" else families.model("qwen3_5", wrapped=False, **pattern)


@functools.cache
def loaded(kind, dtype="float32"):
    engine, computed = tiny.engine(copy.deepcopy(model(kind)), dtype=dtype), []
    assert engine.tuned
    forward = engine.runner.forward
    engine.runner.forward = lambda step, *rest: computed.append(len(step.ids)) or forward(step, *rest)
    return engine, computed


def fresh(kind, blocks=999, slots=99, ends=(), dtype="float32"):
    """Give an idle engine, and a list that grows by the number of tokens in each of its passes."""
    engine, computed = loaded(kind, dtype)
    engine.sleep()
    engine.scheduler = Scheduler(blocks, slots * (kind == "recurrent"))
    engine._ends, computed[:] = np.array(ends, np.int32), []
    return engine, computed


def alone(kind, request, **options):
    """Run each seed by itself on an empty cache, where there is nothing to share."""
    own = [dataclasses.replace(request, seeds=[seed]) for seed in request.seeds]
    return [generate(fresh(kind, **options)[0], [one])[0][0] for one in own]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.token_ids, ours.truncated) == (theirs.token_ids, theirs.truncated)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-3)
        assert ours.candidates == theirs.candidates
        np.testing.assert_allclose(ours.top_logprobs or [], theirs.top_logprobs or [], atol=2e-3)


def distinct_tokens(sequences):
    """Count the nodes of the sequences' prefix tree. No sequence's last token needs computing."""
    return len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids))})


def run_out(engine, found, count):
    while len(found) < count:
        found |= engine.step()
    assert not engine.scheduler.blocks.references.any() and not engine.scheduler.slots.references.any()
    return found


@KINDS
def test_a_group_computes_each_distinct_token_once_and_draws_as_the_plain_engine_does(kind):
    request, plain = (
        Request(PROMPT, list(range(12)), 14, COLD),
        tiny.engine(model(kind), speed={"path": "plain"}),
    )
    engine, computed = fresh(kind, ends=list(plain.model.end_tokens))
    (group,) = generate(engine, [request])
    assert_same(group, generate(plain, [request])[0])
    assert sum(computed) == distinct_tokens([PROMPT + one.token_ids for one in group])
    assert len({tuple(one.token_ids) for one in group}) > 1 and sum(computed[1:]) < 0.8 * 12 * 13


@pytest.mark.parametrize("dtype", tiny.BATCH_INVARIANT)
def test_sharing_changes_no_bit(dtype):
    request = Request(PROMPT, list(range(8)), 10, COLD)
    (group,) = generate(fresh("attention", dtype=dtype)[0], [request])
    assert group == alone("attention", request, dtype=dtype)
    assert len({id(one.token_ids) for one in group}) == 8


@KINDS
def test_episodes_compute_each_distinct_token_once_though_some_end_a_turn_as_their_twins_go_on(kind):
    engine, computed = fresh(kind, ends=range(0, 50, 4))
    rows, lengths = [PROMPT] * 10, set()
    for turn in range(4):
        rows = [row + [9, 7] * turn for row in rows]
        requests = [Request(row, [10 * turn + i], 9, 2 * COLD, cache_key=0) for i, row in enumerate(rows)]
        samples = [sample for (sample,) in generate(engine, requests)]
        for row, one in zip(rows, samples, strict=True):
            expected = tiny.reference_logprobs(model(kind), row, one.token_ids, 2 * COLD)
            assert one.logprobs == pytest.approx(expected.tolist(), abs=2e-3)
        rows = [row + one.token_ids for row, one in zip(rows, samples, strict=True)]
        lengths |= {len(one.token_ids) for one in samples}
    assert len(lengths) > 2 and sum(computed) == distinct_tokens(rows)


@KINDS
def test_a_twin_whose_tool_took_longer_joins_the_row_that_is_under_way(kind):
    engine, computed = fresh(kind)
    for key in range(4):
        engine.add(key, Request(PROMPT, [key], 12, 0.0, cache_key=0))
        engine.step(), engine.step()
    found = run_out(engine, {}, 4)
    assert sum(computed) == len(PROMPT) + 11
    assert_same([found[key][0] for key in range(4)], alone(kind, Request(PROMPT, [0], 12, 0.0)) * 4)


def test_a_late_twin_that_draws_otherwise_starts_from_the_cache_of_the_first():
    engine, computed = fresh("attention")
    requests = [Request(PROMPT, [seed], 12, 1.0) for seed in range(2)]
    engine.add(0, requests[0])
    for _ in range(8):
        engine.step()
    engine.add(1, requests[1])
    found = run_out(engine, {}, 2)
    assert sum(computed) == len(PROMPT) + 11 + 12
    assert_same(found[1], alone("attention", requests[1]))


@settings(max_examples=50)
@given(st.lists(st.floats(-6, 6), min_size=2, max_size=5), st.sampled_from([0.0, 0.5, 1.0]))
def test_a_draw_that_is_sure_is_the_draw(logits, temperature):
    uniforms = torch.linspace(1e-6, 1, 200)
    tokens, logprobs = draw(torch.tensor([logits] * 200), torch.full((200,), temperature), uniforms)
    sure = surely_drawn(logprobs.numpy(), temperature, uniforms.numpy()[:, None])
    assert (tokens == tokens[:, None]).numpy()[sure].all()
    assert sure.mean(0).max() >= 2 * float(logprobs.max().exp()) - 1.02


RULES = [{}, {"cache_key": 0}, {"truncation": Truncation(top_k=3)}, {"top_logprobs": 2}, {"stop": ("a", "3")}]
# The steps that follow it, its prompt's length, its seeds, and whether it is then aborted.
ARRIVALS = st.tuples(
    st.integers(0, 4), st.sampled_from([27, 27, 27, 1]), st.integers(1, 4), st.sampled_from([0, 0, 0, 1])
)


@KINDS
@settings(max_examples=12)
@given(
    st.lists(ARRIVALS, min_size=2, max_size=5),
    st.tuples(st.sampled_from(RULES), st.sampled_from(RULES), st.sampled_from([0.0, COLD / 4, COLD, 1.0])),
    st.tuples(st.sampled_from([1, 4, 7, 12, 99]), st.sampled_from([1, 3, 99]), st.sampled_from([10, 2048])),
    st.integers(0, 30),
)
def test_no_arrival_abort_or_full_cache_changes_a_draw_or_leaks(kind, arrivals, rules, sizes, forget_at):
    (*rules, temperature), (blocks, slots, chunk) = rules, sizes
    engine, _ = fresh(kind, blocks, slots, ends=[5, 11])
    engine.scheduler.max_prefill, requests, found = chunk, {}, {}
    for key, (steps, length, seeds, aborted) in enumerate(arrivals):
        seeds = [4 * key + i for i in range(seeds)]
        requests[key] = Request(PROMPT[:length], seeds, 9, temperature, **rules[key == 2])
        engine.add(key, requests[key])
        for _ in range(steps):
            found |= engine.step()
        if aborted and (oldest := min(requests.keys() - found.keys(), default=None)) is not None:
            engine.abort(oldest)
            del requests[oldest]
        if key == forget_at % 8:
            engine.sleep()
    run_out(engine, found, len(requests))
    assert engine.scheduler.slots.size <= slots and engine.scheduler.blocks.size <= max(blocks, 2)
    for key, request in requests.items():
        assert_same(found[key], alone(kind, request, ends=[5, 11]))
