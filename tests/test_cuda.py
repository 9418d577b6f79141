"""Every CUDA path against the CPU's plain one. With PRETEND_GPU=1 these run without a GPU, on smaller models."""

import contextlib
import gc
import os

import families
import pytest
import tiny
import torch
from pretend_gpu import pretend_gpu
from runs_support import assert_same_run, relative_error, train

from offbeat.inference import generate
from offbeat.models import self_check
from offbeat.samples import Request, TrainSample
from offbeat.trainer import launch

PRETEND = bool(os.environ.get("PRETEND_GPU"))
pytestmark = pytest.mark.skipif(not (PRETEND or torch.cuda.is_available()), reason="needs a GPU")
SHAPE = {"hidden_size": 256, "intermediate_size": 320, "initializer_range": 0.05}
TOKENS = 150
if PRETEND:  # Triton's interpreter takes its time for each layer, head and token
    SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    TOKENS = 3
GROUP = 1 if PRETEND else 4
REQUESTS = [
    Request(list(range(3, 6 + 13 * i)), list(range(4 * i, 4 * i + GROUP)), TOKENS, 1.0) for i in range(3)
]
SAMPLES = [TrainSample([4, 5, 6, 7] * 20, list(range(n, 2 * n)), None, n - 8.5, 0.01) for n in (3, 8, 20)]


@pytest.fixture(autouse=True)
def _device(caplog, monkeypatch):
    """A fast path that fell back would pass on the slow one's numbers."""
    if PRETEND:
        monkeypatch.setitem(self_check._PROMPT_TOKENS, "cuda", 6)
    with pretend_gpu() if PRETEND else contextlib.nullcontext():
        yield
    assert not [
        record.message for record in caplog.get_records("call") if "slower, because" in record.message
    ]


def assert_samples_plainly(build, tolerance, **settings):
    engine, plain = tiny.engine(build(), device="cuda", **settings), build()
    for request, group in zip(REQUESTS, generate(engine, REQUESTS), strict=True):
        for sample in group:
            expected = tiny.reference_logprobs(plain, request.prompt_ids, sample.token_ids)
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def assert_learns_plainly(build, tolerance, **settings):
    gradients = []
    for side in ({"device": "cuda", **settings}, {"speed.path": "plain"}):
        learner = tiny.learner_of(build(), algorithm="reinforce", **side)
        learner.accumulate(SAMPLES)
        gradients.append({name: weight.grad.cpu() for name, weight in learner.policy.parameters.items()})
    assert relative_error(*gradients) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize("without", [None, "cuda_graphs", "varlen_attention", "compile"])
def test_sampling(dtype, tolerance, without):
    speed = {without: False} if without else {}
    assert_samples_plainly(lambda: tiny.model(**SHAPE), tolerance, dtype=dtype, speed=speed)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-2)])
@pytest.mark.parametrize(
    "changes",
    [{}, {"optim.gradient_checkpointing": True}, {"speed.varlen_attention": False}, {"speed.compile": False}],
)
def test_gradients(dtype, tolerance, changes):
    assert_learns_plainly(lambda: tiny.model(**SHAPE), tolerance, dtype=dtype, **changes)


@pytest.mark.parametrize("kind", ["gemma4", "gpt_oss", "deepseek_v3", "qwen3_5"])
def test_other_families(kind):
    graphs = kind not in ("gpt_oss", "deepseek_v3")  # in fp32, torch's products over experts wait for the GPU
    speed = {
        "cuda_graphs": graphs,
        "varlen_attention": not PRETEND,
    }  # test_gpu_kernels.py interprets their features
    assert_samples_plainly(lambda: families.model(kind), 1e-3, speed=speed)
    assert_learns_plainly(lambda: families.model(kind), 1e-3, speed=speed)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_run_in_bf16_resumes_exactly(settings, lora, tmp_path):
    settings |= {"device": "cuda", "dtype": "bfloat16", "lora": lora}
    if PRETEND:
        settings |= {"model": tiny.save(tmp_path / "model", **SHAPE), "speed": {"varlen_attention": False}}
        settings["rollout"]["max_tokens"] = 2
    whole = train(settings, output=str(tmp_path / "whole"))
    assert [row["sampler_gap"] < 0.1 for row in whole.metrics] == [True] * 3
    assert whole.metrics[-1]["kl"] > 0
    assert_same_run(launch.resume(train(settings, steps=2).path, {"steps": 3}), whole)


@contextlib.contextmanager
def with_room_for(size):
    """Have CUDA's own allocator refuse whatever takes more than this many further bytes."""
    gc.collect(), torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_sampling_outlives_a_real_lack_of_memory(caplog):
    engine = tiny.engine(tiny.model(**SHAPE), device="cuda", speed={"varlen_attention": not PRETEND})

    def first_tokens():
        engine.add(0, Request([4, 5, 6], list(range(8)), 20_000, 0.0))  # for which it reserves a large cache
        for _ in range(3):
            engine.step()
        found = (
            engine.drawn(0),
            sum(part.nbytes for both in engine.runner.cache.layers.values() for part in both),
        )
        engine.abort(0), engine.sleep()
        return found

    expected, cache = first_tokens()
    with with_room_for(cache // 3):
        found, smaller = first_tokens()
    assert found == expected and len(found) == 3 and cache / 10 < smaller < cache / 3
    assert "halving the cache" in caplog.text and "halving the batch" not in caplog.text


def test_learning_outlives_a_real_lack_of_memory(caplog):
    count, length = (16, 32) if PRETEND else (48, 600)
    samples = [TrainSample([i], [i] * length, None, i - 8.5, 1e-3) for i in range(count)]
    settings = {"device": "cuda", "algorithm": "reinforce", "speed.varlen_attention": not PRETEND}
    learner, gradients = tiny.learner_of(tiny.model(**SHAPE), **settings), []
    for room in (contextlib.nullcontext(), with_room_for(2**19 if PRETEND else 2**27)):
        learner.zero_grad()
        with room:
            learner.accumulate(samples)
        gradients.append({name: weight.grad.cpu() for name, weight in learner.policy.parameters.items()})
    assert relative_error(*gradients) < 1e-4 and "halving the micro-batch" in caplog.text
