"""Every CUDA path against the CPU's plain one."""

import pytest
import tiny
import torch

import offbeat
from offbeat.inference import generate
from offbeat.records import Request, TrainSample

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPE = {"hidden_size": 256, "intermediate_size": 320, "initializer_range": 0.05}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize("graphs", [False, True])
def test_sampling(dtype, tolerance, graphs):
    settings = {"device": "cuda", "dtype": dtype, "speed.cuda_graphs": graphs}
    engine, plain = tiny.engine(tiny.model(**SHAPE), **settings), tiny.model(**SHAPE)
    requests = [Request(list(range(3, 6 + 5 * i)), list(range(4 * i, 4 * i + 4)), 150, 1.0) for i in range(5)]
    assert engine.tuned
    for request, group in zip(requests, generate(engine, requests), strict=True):
        for sample in group:
            expected = tiny.reference_logprobs(plain, request.prompt_ids, sample.token_ids)
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dtype": "float32"}, 1e-5),
        ({"dtype": "float32", "optim.gradient_checkpointing": True}, 1e-5),
        ({"dtype": "bfloat16"}, 5e-2),
        ({"dtype": "bfloat16", "speed.varlen_attention": True}, 5e-2),
    ],
)
def test_gradients(settings, tolerance):
    targets = [TrainSample([4, 5, 6, 7], list(range(n, 2 * n)), None, n - 8.5, 0.01) for n in (3, 8, 20)]
    gradients = []
    for side in ({"device": "cuda", **settings}, {"speed.path": "plain"}):
        learner = tiny.learner("llama", SHAPE, algorithm="reinforce", **side)
        policy = learner.policy
        assert policy.tuned == ("device" in side)
        learner.accumulate(targets)
        gradients.append(
            torch.cat([parameter.grad.flatten().cpu() for parameter in policy.parameters.values()])
        )
    assert (gradients[0] - gradients[1]).norm() / gradients[1].norm() < tolerance


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_run_in_bf16_and_its_extension(settings, lora):
    run = offbeat.resume(offbeat.train(settings, device="cuda", dtype="bfloat16", lora=lora), steps=5)
    assert [row["sampler_gap"] < 0.1 for row in run.metrics] == [True] * 5
    assert run.metrics[-1]["kl"] > 0
