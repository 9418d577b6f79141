"""A GPU's compiled layers are torch's own operations, so a CPU can hold them to the model's own forward pass."""

import collections
import functools

import pytest
import tiny
import torch

from offbeat import kernels
from offbeat.kernels import compiled
from offbeat.learner.self_check import errors, logits_and_gradient
from offbeat.samples import TrainSample

SCALES = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.2}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
GRANITE_4 = SCALES | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 4}


def learner_to_compile(monkeypatch, kind, changes=None, **settings):
    monkeypatch.setattr(kernels, "on", lambda device: None)
    learner = tiny.learner(kind, changes, speed={"path": "plain"}, **settings)
    for name, weight in learner.policy.parameters.items():
        if weight.ndim == 1 or "lora_B" in name:  # fresh norms, biases and adapters change nothing
            weight.data += torch.linspace(-0.3, 0.3, weight.numel()).view_as(weight)
    learner.policy.compiled = True
    return learner


@pytest.mark.parametrize(
    ("kind", "changes", "lora"),
    [
        ("qwen2", {"pad_token_id": 11}, None),
        ("qwen3", {}, None),
        ("qwen3", {}, {"rank": 2}),
        ("mixtral", EXPERTS, None),
        ("smollm3", {"no_rope_layers": [1, 0]}, None),
        ("granitemoeshared", SCALES | EXPERTS | {"shared_intermediate_size": 16}, None),
        ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "nope"}, None),
    ],
)
def test_layers_give_the_models_own_logits_and_gradient_also_when_recomputed(
    monkeypatch, kind, changes, lora
):
    used = []
    monkeypatch.setattr(compiled, "_compile", lambda function: used.append(function.__name__) or function)
    policy = learner_to_compile(monkeypatch, kind, changes, lora=lora).policy
    expected = logits_and_gradient(policy)
    with policy.tune():
        with policy.recomputing():
            recomputed = logits_and_gradient(policy)
        used.clear()
        for found in (recomputed, logits_and_gradient(policy)):
            assert errors(found, expected)[0] < 1e-5
            torch.testing.assert_close(found[1], expected[1], atol=1e-5, rtol=1e-3)
    assert used.count("split_heads") == 2 and errors(logits_and_gradient(policy), expected) == (0, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_log_probs_with_banned_tokens(dtype):
    logits, ids = (
        (9 * torch.randn(5, 40, generator=torch.Generator().manual_seed(0))).to(dtype),
        torch.arange(5),
    )
    logits[:, -1] = -torch.inf
    found = compiled.token_logprobs.__wrapped__(logits.requires_grad_(), ids)
    sides = found, logits.float().log_softmax(-1)[ids, ids]
    torch.testing.assert_close(*((side, *torch.autograd.grad(side.sum(), logits)) for side in sides))


def test_each_function_is_one_graph_for_every_layer_and_number_of_tokens(monkeypatch):
    graphs = collections.Counter()

    @functools.cache
    def counting(function):
        def backend(graph, inputs):
            graphs[function.__name__] += 1
            return graph

        return torch.compile(function, backend=backend, dynamic=False, fullgraph=True)

    monkeypatch.setattr(compiled, "_compile", counting)
    learner = learner_to_compile(monkeypatch, "qwen3")
    learner.policy.tune()
    for tokens in (2, 16, 32, 77):  # some equal a width
        learner.accumulate([TrainSample([4], [5] * tokens, None, 1.0, 1.0)])
    torch._dynamo.reset()
    assert graphs == dict.fromkeys(("rms_norm", "split_heads", "add_rms_norm", "swiglu"), 1)
