"""What episodes of several turns need of our engine: a cache that lasts, and requests that come and go."""

import dataclasses
import random

import pytest
import tiny
import torch

from offbeat.inference import generate
from offbeat.samples import Request


def engine_that_counts(**settings):
    built = tiny.model(eos_token_id=None)
    engine, computed = tiny.engine(built, **settings), []
    engine._ends = engine._ends[:0]
    forward = engine.runner.forward
    engine.runner.forward = lambda step, *rest: computed.append(len(step.ids)) or forward(step, *rest)
    return built, engine, computed


def tokens(draws, count):
    return [draws.randrange(3, 40) for _ in range(count)]


def test_eight_turns_compute_each_token_once_and_a_group_its_prompt_once():
    built, engine, computed = engine_that_counts()
    draws = random.Random(0)
    rows = [tokens(draws, 45)] * 4
    for turn in range(8):
        rows = [row + tokens(draws, draws.randrange(1, 40) if turn else 0) for row in rows]
        requests = [Request(row, [8 * i + turn], 7, 1.0, cache_key=0) for i, row in enumerate(rows)]
        for index, (sample,) in enumerate(generate(engine, requests)):
            expected = tiny.reference_logprobs(built, rows[index], sample.token_ids)
            torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=1e-4, rtol=0)
            rows[index] = rows[index] + sample.token_ids
        generate(engine, [Request(tokens(draws, 200), [0], 1, 1.0)])  # others work while the tools run
    assert sum(computed) - 8 * 200 == len({tuple(row[:end]) for row in rows for end in range(1, len(row))})


def test_turns_stay_right_when_the_cache_is_too_small_to_keep_them():
    built, engine, _ = engine_that_counts()
    engine.scheduler.blocks.capacity, draws = 7, random.Random(1)
    rows = [tokens(draws, 20)] * 5
    for turn in range(5):
        requests = [Request(row, [8 * i + turn], 9, 1.0, cache_key=0) for i, row in enumerate(rows)]
        for index, (sample,) in enumerate(generate(engine, requests)):
            expected = tiny.reference_logprobs(built, rows[index], sample.token_ids)
            torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=1e-4, rtol=0)
            rows[index] = rows[index] + sample.token_ids + tokens(draws, draws.randrange(12))


@pytest.mark.parametrize("dtype", tiny.BATCH_INVARIANT)
def test_a_turn_gets_the_same_bits_whatever_shares_its_batch(dtype):
    engine = tiny.engine(tiny.model(hidden_size=256, intermediate_size=1536), dtype=dtype)
    draws = random.Random(2)
    requests = [Request(tokens(draws, 10 + 9 * i), [i], 12, 1.0, cache_key=i) for i in range(5)]
    together = generate(engine, requests)
    engine.sleep()
    assert [generate(engine, [request])[0] for request in requests] == together


@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("dropped", [0, 1])
def test_an_aborted_request_frees_its_blocks_and_leaves_its_twin_alone(steps, dropped):
    _, engine, _ = engine_that_counts()
    request = Request(tokens(random.Random(3), 40), [0], 10, 1.0, cache_key=0)
    twins = [request, dataclasses.replace(request, seeds=[1])]
    expected = generate(engine, twins)[1 - dropped]
    engine.sleep()
    for key, twin in enumerate(twins):
        engine.add(key, twin)
    for _ in range(steps):
        engine.step()
    assert engine.drawn(1 - dropped) == expected[0].token_ids[:steps]
    engine.abort(dropped)
    assert [found for _ in range(12) if (found := engine.step())] == [{1 - dropped: expected}]
    assert not engine.scheduler.blocks.references.any()
