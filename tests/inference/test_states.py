"""The engine on a model with recurrent layers: whatever it shares, keeps or computes again, no number changes."""

import functools
import random

import families
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.inference import generate
from offbeat.inference.blocks import BLOCK
from offbeat.inference.scheduler import Scheduler
from offbeat.samples import Request

SYSTEM = [3 + i % 31 for i in range(3 * BLOCK + 5)]


@functools.cache
def built():
    pattern = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return families.model("qwen3_5", wrapped=False, **pattern)


def engine_that_counts():
    engine, computed = tiny.engine(built()), []
    assert engine.tuned
    engine._ends, forward = engine._ends[:0], engine.runner.forward
    engine.runner.forward = lambda step, *rest: computed.append(len(step.ids)) or forward(step, *rest)
    return engine, computed


@torch.no_grad()
def assert_right(requests, groups):
    for request, group in zip(requests, groups, strict=True):
        for sample in group:
            expected = tiny.reference_logprobs(built(), request.prompt_ids, sample.token_ids)
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def engine():
    return engine_that_counts()[0]


# The steps to wait, the tokens shared with others and its own, the seeds, the limit, and whether it is a turn.
ARRIVALS = st.tuples(
    *(st.integers(*span) for span in [(0, 4), (0, 100), (1, 40), (1, 3), (1, 12)]), st.booleans()
)


@settings(max_examples=15)
@given(
    st.lists(ARRIVALS, min_size=2, max_size=5),
    st.sampled_from([1, 6, 9, 99]),
    st.sampled_from([1, 3, 99]),
    st.sampled_from([7, BLOCK, 2048]),
)
def test_no_cache_size_chunk_or_arrival_changes_a_number_or_leaks_a_slot(
    engine, arrivals, blocks, slots, chunk
):
    engine.sleep()
    engine.scheduler = scheduler = Scheduler(blocks, slots)
    scheduler.max_prefill, requests, found = chunk, [], {}
    for key, (wait, shared, own, seeds, limit, turn) in enumerate(arrivals):
        before = SYSTEM[:shared]
        if turn and found:
            before = requests[max(found)].prompt_ids + found[max(found)][0].token_ids
        seeds = [10 * key + i for i in range(seeds)]
        requests.append(
            Request(before + [4 + own % 3] * own, seeds, limit, 1.0, cache_key=0 if turn else None)
        )
        engine.add(key, requests[-1])
        for _ in range(3 * wait):
            found |= engine.step()
    while len(found) < len(requests):
        found |= engine.step()
    assert not scheduler.slots.references.any() and scheduler.slots.size <= slots
    assert_right(requests, [found[key] for key in range(len(requests))])


def test_sequences_that_a_full_cache_puts_back_get_their_states_again():
    engine, computed = engine_that_counts()
    engine.scheduler.blocks.capacity = 6
    requests = [Request(SYSTEM[:30], [0, 1, 2, 3], 45, 1.0)]
    assert_right(requests, generate(engine, requests))
    assert sum(computed) > 30 + 4 * 44


def test_a_group_shares_its_prompt_and_prompts_from_the_third_on_their_system_message():
    engine, computed = engine_that_counts()
    requests = [Request([*SYSTEM, 5 + i, 6], [0, 1, 2], 1, 1.0) for i in range(6)]
    assert_right(requests, generate(engine, requests))
    assert sum(computed) == 2 * 3 * BLOCK + 6 * 7


def test_a_turn_starts_from_the_state_at_the_end_of_the_last():
    engine, computed = engine_that_counts()
    draws, rows = random.Random(0), [SYSTEM[:26]] * 3  # so that a turn also ends with its block
    for turn in range(4):
        rows = [row + [9] * (draws.randrange(1, 40) if turn else 0) for row in rows]
        requests = [Request(row, [8 * i + turn], 7, 1.0, cache_key=0) for i, row in enumerate(rows)]
        assert_right(requests, groups := generate(engine, requests))
        rows = [row + sample.token_ids for row, (sample,) in zip(rows, groups, strict=True)]
    assert sum(computed) == 26 + sum(len(row) - 26 - 1 for row in rows)
