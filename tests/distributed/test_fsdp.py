"""Two sharded learners against one whole one, for each kind of model and path. No Ray is needed for that."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from runs_support import relative_error
from sharded_work import join, work

from offbeat.distributed.balancing import balance, balance_samples, in_order
from offbeat.records import TrainSample

WIDE = {"hidden_size": 256, "intermediate_size": 320, "vocab_size": 301}  # tuned kernels, and uneven shards
CASES = {
    "tuned kernels": ("llama", WIDE, {"algorithm": {"name": "gspo", "kl_coef": 0.1, "entropy_coef": 0.1}}),
    "tied, recomputed": ("qwen2", WIDE, {"optim.gradient_checkpointing": True}),
    "plain path": ("gpt2", {}, {"speed.path": "plain"}),
    "bf16": ("llama", {}, {"dtype": "bfloat16", "algorithm": "reinforce"}),
    "bf16, layer norms": ("gpt2", {}, {"dtype": "bfloat16", "algorithm": "reinforce"}),
    "LoRA": ("llama", {}, {"lora": {"rank": 1}}),
    "LoRA over bf16": ("qwen2", {}, {"lora": {"rank": 2}, "dtype": "bfloat16"}),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    file, context = str(tmp_path_factory.mktemp("pair") / "meeting"), multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context, join, (file, 0)) as first,
        ProcessPoolExecutor(1, context, join, (file, 1)) as second,
    ):
        yield first, second


@pytest.mark.parametrize("case", CASES)
def test_sharded_learners_equal_one(pair, tmp_path, case):
    kind, shape, settings = CASES[case]
    common = {"optim.lr": 5e-5, "optim.micro_batch_tokens": 40, "algorithm": "grpo"}
    config = tiny.config(model=tiny.save(tmp_path, kind, **shape), **common | settings)
    running = [pool.submit(work, config, rank) for rank, pool in enumerate(pair)]
    tuned, numbers, kl, gradients, weights, first = work(config)
    found, other = (future.result(timeout=240) for future in running)
    tolerance = 3e-2 if "bf16" in case else 1e-5
    assert found[0] == tuned == (case != "plain path")
    assert found[1] == other[1] == pytest.approx(numbers, rel=10 * tolerance)
    assert found[2] == pytest.approx(kl, abs=tolerance) and max(kl) > 0
    assert relative_error(found[3], gradients) < tolerance
    assert relative_error(found[4], weights) < tolerance
    assert relative_error(found[5], first) == 0  # dithering does not depend on the sharding


@given(st.lists(st.integers(1, 1000), max_size=30), st.integers(1, 5))
def test_a_deal_is_even_and_can_be_undone(costs, count):
    hands = balance(costs, count)
    assert in_order(hands, [[costs[i] for i in hand] for hand in hands]) == costs
    loads = [sum(costs[i] for i in hand) for hand in hands]
    assert max(loads) - min(loads) <= max(costs, default=0)


def test_groups_are_dealt_whole_by_their_tokens():
    sizes = {4: [50, 50], 5: [10, 10, 10], 6: [20, 20, 20]}
    targets = [TrainSample([prompt], [7] * size) for prompt, group in sizes.items() for size in group]
    assert balance_samples(targets, 2) == [[0, 1], [2, 3, 4, 5, 6, 7]]
