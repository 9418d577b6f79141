"""Every CUDA path against the CPU's plain one. With PRETEND_GPU=1 these run without a GPU, in many minutes."""

import contextlib
import os

import families
import pytest
import tiny
import torch
from pretend_gpu import pretend_gpu
from runs_support import assert_same_run, relative_error, train

from offbeat.inference import generate
from offbeat.samples import Request, TrainSample
from offbeat.trainer import launch

PRETEND = bool(os.environ.get("PRETEND_GPU"))
pytestmark = pytest.mark.skipif(not (PRETEND or torch.cuda.is_available()), reason="needs a GPU")
SHAPE = {"hidden_size": 256, "intermediate_size": 320, "initializer_range": 0.05}
TOKENS = 6 if PRETEND else 150
REQUESTS = [Request(list(range(3, 6 + 13 * i)), list(range(4 * i, 4 * i + 4)), TOKENS, 1.0) for i in range(3)]
SAMPLES = [TrainSample([4, 5, 6, 7] * 20, list(range(n, 2 * n)), None, n - 8.5, 0.01) for n in (3, 8, 20)]


@pytest.fixture(autouse=True)
def _device(caplog):
    """A fast path that fell back would pass on the slow one's numbers."""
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
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("kernels", [False, True])
def test_sampling(dtype, tolerance, graphs, kernels):
    speed = {"cuda_graphs": graphs, "varlen_attention": kernels}
    assert_samples_plainly(lambda: tiny.model(**SHAPE), tolerance, dtype=dtype, speed=speed)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-2)])
@pytest.mark.parametrize(
    "changes", [{}, {"optim.gradient_checkpointing": True}, {"speed.varlen_attention": False}]
)
def test_gradients(dtype, tolerance, changes):
    assert_learns_plainly(lambda: tiny.model(**SHAPE), tolerance, dtype=dtype, **changes)


@pytest.mark.parametrize("kind", ["gemma4", "gpt_oss", "deepseek_v3", "qwen3_5"])
def test_other_families(kind):
    graphs = kind not in ("gpt_oss", "deepseek_v3")  # in fp32, torch's products over experts wait for the GPU
    assert_samples_plainly(lambda: families.model(kind), 1e-3, speed={"cuda_graphs": graphs})
    assert_learns_plainly(lambda: families.model(kind), 1e-3)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_run_in_bf16_resumes_exactly(settings, lora, tmp_path):
    settings |= {"device": "cuda", "dtype": "bfloat16", "lora": lora}
    whole = train(settings, output=str(tmp_path / "whole"))
    assert [row["sampler_gap"] < 0.1 for row in whole.metrics] == [True] * 3
    assert whole.metrics[-1]["kl"] > 0
    assert_same_run(launch.resume(train(settings, steps=2).path, {"steps": 3}), whole)
