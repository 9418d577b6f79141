"""Two sharded learners against one whole one, for each kind of model and path. No Ray is needed for that."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from rounding import rounding_error
from runs_support import relative_error, save_now, stored
from sharded_work import broadcast_weights, copy_checkpoint, join, odd_weights, targets_of, work

from offbeat.config import ModelSettings
from offbeat.distributed.balancing import balance, balance_samples, in_order
from offbeat.distributed.broadcast import BroadcastError
from offbeat.models import load_model
from offbeat.runs.checkpoints import VERSION, Checkpoints
from offbeat.samples import TrainSample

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
    file, context = (
        str(tmp_path_factory.mktemp("pair") / "meeting"),
        multiprocessing.get_context("forkserver"),
    )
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
    # This goes first, so that one process compiles the kernels and not all three.
    tuned, numbers, kl, gradients, weights, first = work(config)
    running = [pool.submit(work, config, rank) for rank, pool in enumerate(pair)]
    found, other = (future.result(timeout=240) for future in running)
    tolerance = 3e-2 if "bf16" in case else 1e-5
    assert found[0] == tuned == (case != "plain path")
    assert found[1] == other[1] == pytest.approx(numbers, rel=10 * tolerance)
    assert found[2] == pytest.approx(kl, abs=tolerance) and max(kl) > 0
    # Both gradients are rounded, each about as much as transformers' own.
    error = rounding_error(tiny.model(kind, **shape).to(getattr(torch, config.dtype)), targets_of(3))
    assert relative_error(found[3], gradients) < 4 * error < 30 * tolerance
    assert relative_error(found[4], weights) < tolerance
    assert relative_error(found[5], first) == 0  # dithering does not depend on the sharding


def whole_tensors(config):
    return tiny.Learner(load_model(ModelSettings.of(config), tiny.tokenizer()), config).tensors()


def on_both(pair, function, *arguments):
    return [future.result(timeout=240) for future in [pool.submit(function, *arguments) for pool in pair]]


# An odd vocabulary makes uneven shards, and an adapter of rank 1 leaves the second learner no row at all.
@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 1}, "dtype": "bfloat16"}], ids=["full", "LoRA"])
def test_each_learner_writes_its_own_rows_and_any_number_can_read_them(pair, tmp_path, settings, caplog):
    config = tiny.config(model=tiny.save(tmp_path / "model", vocab_size=301), algorithm="grpo", **settings)
    shapes = whole_tensors(config)
    state = {stem: {name: torch.rand(t.shape) for name, t in named.items()} for stem, named in shapes.items()}
    store = Checkpoints(tmp_path)
    save_now(store, 1, state, keep=9)

    def copy_step(step):
        def write(folder):
            first, second = on_both(pair, copy_checkpoint, config, store.path(step), folder, 2000)
            assert len(first) > 2 and len(second) > 2 and not first.keys() & second.keys()
            return SimpleNamespace(result=lambda: first | second)

        store.save(step + 1, write, [], keep=9).whole.result()

    copy_step(1)  # from whole files
    copy_step(2)  # from the learners' own
    torch.testing.assert_close({stem: stored(store.path(3), stem) for stem in state}, state, atol=0, rtol=0)
    manifest = json.loads((store.path(3) / "checkpoint.json").read_text())
    files = {file for file in store.path(3).rglob("*") if file.is_file()}
    assert files == {store.path(3) / name for name in [*manifest["sha256"], "checkpoint.json"]}  # no pickle
    assert (manifest["format_version"], store.newest_good()) == (VERSION, 3)
    max(files).write_bytes(max(files).read_bytes()[:-1] + b"!")
    assert store.newest_good() == 2 and "has changed" in caplog.text


def test_one_learners_failed_write_is_an_os_error_that_leaves_both_in_step(pair, tmp_path):
    config, store = tiny.config(model=tiny.save(tmp_path / "model"), algorithm="grpo"), Checkpoints(tmp_path)
    save_now(store, 1, whole_tensors(config), keep=1)
    (tmp_path / "new/weights/shard-00002-model-00001-of-00001.safetensors").mkdir(parents=True)
    arguments = copy_checkpoint, config, store.path(1), tmp_path / "new", 2**30
    first, second = [pool.submit(*arguments) for pool in pair]
    with pytest.raises(OSError, match="Is a directory"):
        second.result(timeout=240)
    assert first.result(timeout=240)
    assert all(on_both(pair, *arguments[:3], tmp_path / "other", 2**30))


def test_a_broadcast_brings_every_tensor_in_buckets_or_fails_at_once(pair, tmp_path):
    def started(name, wanted):
        file = str(tmp_path / "store")
        return [pool.submit(broadcast_weights, file, name, rank, wanted) for rank, pool in enumerate(pair)]

    sender, receiver = started("broken", wanted=1)
    assert list(receiver.result(timeout=60)) == ["three"]
    with pytest.raises(BroadcastError):
        sender.result(timeout=60)
    sender, receiver = started("whole", wanted=None)
    assert sender.result(timeout=60) == [["three", "turned", "scalar"], ["large"], ["empty", "last"]]
    torch.testing.assert_close(receiver.result(timeout=60), odd_weights(), atol=0, rtol=0)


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
