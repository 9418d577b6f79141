"""The CUDA branches on real numbers, without a GPU. `pretend_gpu.py` says what that can and cannot show."""

import importlib.util
import sys

import families
import numpy as np
import pytest
import tiny
import torch
from pretend_gpu import pretend_gpu
from runs_support import relative_error

from offbeat.commands.doctor import checks
from offbeat.inference import generate, graphs
from offbeat.inference.kv_cache import PagedPlan
from offbeat.kernels import compiled
from offbeat.models import adapters, memory
from offbeat.models.hardware import upload
from offbeat.samples import Request, TrainSample

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py runs on the real one")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton has no wheel here")
GPU = {"device": "cuda", "speed.cuda_graphs": True, "speed.varlen_attention": True}
NO_KERNELS = GPU | {"speed.varlen_attention": False}
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SAMPLES = [TrainSample([4, 5, 6, 7], list(range(n, 2 * n)), None, n - 8.5, 0.01) for n in (3, 8, 20)]


@pytest.fixture(autouse=True)
def _short_trials(monkeypatch):
    monkeypatch.setattr("offbeat.models.self_check._PROMPT_TOKENS", {"cpu": 30, "cuda": 6})


def assert_right(built, requests, groups, tolerance=1e-4):
    for request, group in zip(requests, groups, strict=True):
        for sample in group:
            expected = tiny.reference_logprobs(built, request.prompt_ids, sample.token_ids)
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def gradient(learner):
    learner.accumulate(SAMPLES)
    return {name: weight.grad.cpu() for name, weight in learner.policy.parameters.items()}


def test_the_pretence_finds_mixed_devices_waits_and_stale_graphs():
    with pretend_gpu() as gpu:
        ones, (sent,) = torch.ones(2, device="cuda"), upload(torch.device("cuda"), np.arange(2))
        with pytest.raises(RuntimeError, match="same device"):
            ones + torch.ones(2)
        assert ones[sent].is_cuda and not gpu.syncs
        _ = float(ones[0]), ones.tolist(), ones[torch.arange(2)], ones[ones > 0], torch.ones(2).to("cuda")
        assert gpu.syncs.total() == 5
        graph, total, factor = torch.cuda.CUDAGraph(), torch.zeros(2, device="cuda"), 2
        graph.capture_begin()
        total += factor * ones
        with pytest.raises(RuntimeError, match="capturing"):
            total.cpu()
        graph.capture_end()
        ones.mul_(3)
        ones.data, factor = 100 * ones, 100
        graph.replay()
        assert total.tolist() == [6, 6]


@needs_triton
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"), [("gemma2", "float32", 1e-4), ("qwen2", "bfloat16", 0.1)]
)
def test_kernels_in_graphs_sample_and_learn_with_one_sync_a_step(kind, dtype, tolerance, caplog):
    requests, steps = [Request(list(range(3, 33)), [0, 1], 4, 1.0), Request([4, 5], [2], 2, 1.0)], []
    with pretend_gpu() as gpu:
        engine = tiny.engine(tiny.model(kind, **SMALL), steps.append, dtype=dtype, **GPU)
        gpu.syncs.clear(), steps.clear()
        groups = generate(engine, requests)
        assert list(gpu.syncs.values()) == [len(steps)] and gpu.replayed >= 5
        found = gradient(tiny.learner(kind, SMALL, algorithm="reinforce", dtype=dtype, **GPU))
    assert not caplog.messages and len(gpu.launches) == 6
    assert_right(tiny.model(kind, **SMALL), requests, groups, tolerance)
    expected = gradient(tiny.learner(kind, SMALL, algorithm="reinforce", speed={"path": "plain"}))
    assert relative_error(found, expected) < tolerance / 2


@pytest.mark.parametrize("recurrent", [False, True])
def test_graphs_follow_buckets_a_full_cache_and_new_weights(recurrent, caplog, monkeypatch):
    def built():
        pattern = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        return families.model("qwen3_5", wrapped=False, **pattern) if recurrent else tiny.model(**SMALL)

    monkeypatch.setitem(memory.LOGITS_PER_CHUNK, "cuda", 4 * 64)  # so that a step draws in several chunks
    requests = [
        Request(list(range(3 + i, 33)), list(range(4 * i, 4 * i + 4)), 7 - 2 * i, 1.0) for i in range(3)
    ]
    later, steps = built(), []
    for weight in later.parameters():
        weight.data *= 1.2
    with pretend_gpu() as gpu:
        engine = tiny.engine(
            built(), steps.append, **NO_KERNELS, rollout={"cache_gib": 1e-3 if recurrent else 6e-5}
        )
        generate(engine, requests[2:])
        engine.load_weights(later.named_parameters())
        gpu.syncs.clear(), steps.clear()
        recorded, groups = gpu.recorded, generate(engine, requests)
    assert not caplog.messages and list(gpu.syncs.values()) == [len(steps)]
    assert gpu.recorded - recorded == 2 and gpu.replayed > 5
    assert_right(later, requests, groups)


def test_sequences_that_agree_share_a_row_of_a_graph_and_part_into_a_larger_one():
    requests, steps = [Request(list(range(3, 33)), list(range(16)), 12, 0.15)], []
    with pretend_gpu() as gpu:
        engine = tiny.engine(tiny.model(**SMALL), steps.append, **NO_KERNELS)
        gpu.syncs.clear(), steps.clear()
        (group,), buckets = generate(engine, requests), {rows for rows, _ in engine.runner.graphs._recorded}
    assert list(gpu.syncs.values()) == [len(steps)] and buckets == {8, 16}
    (plain,) = generate(tiny.engine(tiny.model(**SMALL), speed={"path": "plain"}), requests)
    assert [one.token_ids for one in group] == [one.token_ids for one in plain]


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_adapters_are_merged_once_for_each_version_if_there_is_room(kind, room, monkeypatch, caplog):
    def built():
        return families.model(kind, **SMALL) if kind in families.FAMILIES else tiny.model(kind, **SMALL)

    settings, requests, merges = {"lora": {"rank": 2}}, [Request([4, 5, 6], [0, 1], 3, 1.0)], []
    plain, merge = tiny.engine(built(), speed={"path": "plain"}, **settings), adapters._merged_weight
    weights = [(name, weight + 0.1) for name, weight in plain.model.weights(merged=False)]
    plain.load_weights(weights)
    (expected,) = generate(plain, requests)
    if not room:
        monkeypatch.setattr("offbeat.inference.engine.copied_bytes", lambda model: 60 * memory.GIB)
    with pretend_gpu():
        engine = tiny.engine(built(), **settings, **NO_KERNELS | {"speed.cuda_graphs": kind == "qwen2"})
        engine.load_weights(weights)
        monkeypatch.setattr(
            adapters, "_merged_weight", lambda *given: merges.append("experts") or merge(*given)
        )
        for name, module in engine.model.module.named_modules():
            if name.endswith("lora_A.default"):
                module.register_forward_hook(lambda *_: merges.append("unmerged"))
        (found,) = generate(engine, requests)
    assert not caplog.messages and ("unmerged" in merges) != room
    assert merges.count("experts") == (kind == "qwen3_moe") * (3 if room else 9)  # two stacks and the router
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids and ours.logprobs == pytest.approx(
            theirs.logprobs, abs=1e-4
        )


def test_there_are_few_buckets_and_large_ones_waste_a_third_at_most():
    buckets = {rows: graphs.bucket(rows, 8) for rows in range(1, 2049)}
    assert len(set(buckets.values())) == 13 and (buckets[9], buckets[257]) == (16, 384)
    assert all(rows <= size <= max(1.5 * rows, 128) for rows, size in buckets.items())


def without_triton(monkeypatch):
    for name in ("offbeat.inference.gpu", "offbeat.learner.gpu"):
        monkeypatch.setitem(sys.modules, name, None)


def waiting_in_a_step(monkeypatch):
    write = PagedPlan.write
    monkeypatch.setattr(
        PagedPlan, "write", lambda self, *given: int(self.offsets[0]) * [] or write(self, *given)
    )


def compiling_wrongly(monkeypatch):
    monkeypatch.setattr(compiled, "swiglu", lambda gate_up: gate_up.chunk(2, -1)[0])


def replaying_nothing(monkeypatch):
    monkeypatch.setattr("pretend_gpu._Graph.replay", lambda self: None)


@pytest.mark.parametrize(
    ("faults", "settings", "line"),
    [
        (
            [without_triton],
            GPU,
            "the GPU kernels, which is slower, because a trial pass raised ModuleNotFound",
        ),
        ([compiling_wrongly], NO_KERNELS, "compilation, which is slower, because its log-probs differ"),
        ([replaying_nothing], NO_KERNELS, "CUDA graphs, which is slower, because its log-probs differ"),
        (
            [without_triton, waiting_in_a_step],
            GPU | {"speed.compile": False},
            "CUDA graphs and the GPU kernels, which is slower",
        ),
    ],
)
def test_the_engine_drops_what_fails_with_one_line(faults, settings, line, monkeypatch, caplog):
    for fault in faults:
        fault(monkeypatch)
    requests = [Request([4, 5, 6], [0], 3, 1.0)]
    with pretend_gpu() as gpu:
        engine = tiny.engine(tiny.model(**SMALL), **settings)
        assert engine.tuned and gpu.sync_mode == "default" and not gpu.recording
        groups = generate(engine, requests)
    assert len(caplog.messages) == 1 and caplog.messages[0].startswith(f"Sampling without {line}")
    assert_right(tiny.model(**SMALL), requests, groups)


def with_a_wrong_gradient(monkeypatch):
    ops = pytest.importorskip("offbeat.kernels.gpu.ops")
    backward = ops._RowAttention.backward
    monkeypatch.setattr(ops._RowAttention, "backward", lambda ctx, gradient: backward(ctx, 2 * gradient))


def with_wrong_log_probs(monkeypatch):
    monkeypatch.setattr(compiled, "token_logprobs", lambda logits, ids: logits[:, 0].float())


@pytest.mark.parametrize(
    ("fault", "paths", "name"),
    [
        (without_triton, GPU, "the GPU kernels"),
        (with_a_wrong_gradient, GPU | {"speed.compile": False}, "the GPU kernels"),
        (with_wrong_log_probs, NO_KERNELS, "compilation"),
    ],
)
def test_the_learner_drops_what_fails_with_one_line(fault, paths, name, monkeypatch, caplog):
    fault(monkeypatch)
    settings = {"algorithm": "reinforce", "optim.gradient_checkpointing": True}
    with pretend_gpu():
        learner = tiny.learner("gemma2", SMALL, **settings, **paths)
        found = gradient(learner)
        assert learner.policy.tuned and max(learner.reference_stats(SAMPLES)[0].kl) < 1e-6
    assert len(caplog.messages) == 1 and caplog.messages[0].startswith(f"Learning without {name},")
    assert relative_error(found, gradient(tiny.learner("gemma2", SMALL, **settings))) < 1e-5
    assert not torch.are_deterministic_algorithms_enabled()


def test_doctor_fails_a_row_whose_fast_path_fell_back(monkeypatch):
    without_triton(monkeypatch)
    monkeypatch.setattr(
        checks, "_SHAPE", checks._SHAPE | SMALL | {"hidden_size": 16, "intermediate_size": 16}
    )
    with pretend_gpu():
        rows = dict(checks.checks_for(torch.device("cuda")))
        ok, detail = checks.verdict_of(rows["memory given back, bfloat16"])
    assert not ok and detail.startswith("Sampling without the GPU kernels")
