"""Each kernel against plain torch, in fp32 and bf16."""

import functools
import sys

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs_support import assert_close_runs, train
from torch.nn.functional import rms_norm, silu

from offbeat import kernels
from offbeat.inference.fused import KernelPlan
from offbeat.inference.kv_cache import KVCache, PagedPlan, StepTensors
from offbeat.inference.sampling import draw
from offbeat.inference.scheduler import Step
from offbeat.kernels import ops
from offbeat.learner import fused
from offbeat.learner.packed_attention import PackedPlan
from offbeat.learner.packing import pack
from offbeat.models.attention import Layer
from offbeat.models.precision import dither

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _three_threads():
    """The suite runs on one, which would hide a race."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def assert_close(found, expected, dtype):
    error = (found.double() - expected.double()).norm()
    assert error <= (3e-6 if dtype == torch.float32 else 6e-3) * max(
        expected.double().norm(), expected.numel() ** 0.5
    )


def assert_same_function(ours, plain, inputs, dtype):
    """In value and gradient. The plain one computes in float64."""
    sides = [
        [part.clone().requires_grad_() for part in inputs],
        [part.double().requires_grad_() for part in inputs],
    ]
    found, expected = ours(*sides[0]), plain(*sides[1])
    assert_close(found, expected, dtype)
    gradient = torch.randn(found.shape).to(found.dtype)
    found.backward(gradient)
    expected.backward(gradient.double())
    for one, other in zip(*sides, strict=True):
        assert_close(one.grad, other.grad, dtype)


@DTYPES
def test_rms_norm(dtype):
    inputs = [torch.randn(1, 70, 37) * 30, torch.randn(37)]
    ours, plain = (
        (lambda x, w: fused._RmsNorm.apply(x, w, 0.1, dtype)),
        lambda x, w: rms_norm(x, [37], w, 0.1),
    )
    assert_same_function(ours, plain, inputs, dtype)


@DTYPES
def test_gated_mlp(dtype):
    def ours(gate, up, weight):
        return fused._GatedDown.apply(gate, up, weight, lambda inner: inner @ weight.T)

    inputs = [part.to(dtype) for part in (torch.randn(9, 50) * 40, torch.randn(9, 50), torch.randn(7, 50))]
    assert_same_function(ours, lambda gate, up, weight: (silu(gate) * up) @ weight.T, inputs, dtype)


@DTYPES
def test_rotary(dtype):
    angles = torch.randn(5, 12).repeat(1, 2)

    def plain(x):
        return x * angles.cos()[:, None] + torch.cat([-x[..., 12:], x[..., :12]], -1) * angles.sin()[:, None]

    inputs = [torch.randn(5, 3, 24).to(dtype)]
    assert_same_function(
        lambda x: fused._Rotary.apply(x, angles.cos(), angles.sin(), dtype), plain, inputs, dtype
    )


@DTYPES
def test_token_logprobs(dtype):
    logits, ids = (torch.randn(6, 1300) * 9).to(dtype), torch.arange(6) * 200
    logits[:, 7] = -torch.inf
    ours, plain = (lambda x: fused.TokenLogprobs.apply(x, ids)), lambda x: x.log_softmax(-1)[range(6), ids]
    assert_same_function(ours, plain, [logits], dtype)


@DTYPES
@pytest.mark.parametrize("fault", [torch.nan, -torch.nan, torch.inf])
def test_a_broken_logit_is_never_hidden(dtype, fault):
    logits, ones = torch.randn(2, 700).to(dtype), np.ones(2, np.float32)
    logits[1, 333] = fault
    assert fused.TokenLogprobs.apply(logits, torch.zeros(2, dtype=torch.int64)).isfinite().tolist() == [
        True,
        False,
    ]
    assert np.isfinite(ops.draw(logits, ones, ones / 2)[1]).tolist() == [True, False]


@DTYPES
def test_draw(dtype):
    logits = (torch.randn(300, 1700) * 3).to(dtype)
    logits[:, :600], logits[:, -30:] = -torch.inf, -torch.inf
    temperatures, uniforms = torch.tensor([0.0, 0.5, 1.3] * 100), 1 - torch.rand(300)
    expected = draw(logits.double(), temperatures.double(), uniforms.double())
    tokens, logprobs = ops.draw(logits, temperatures.numpy(), uniforms.numpy())
    assert tokens.tolist() == expected[0].tolist() and logprobs == pytest.approx(
        expected[1].numpy(), abs=1e-5
    )
    ends = ops.draw(logits[:2], np.full(2, 9, np.float32), np.array([1e-30, 1], np.float32))[0]
    assert ends.tolist() == [600, 1669]


def plain_attention(layer, query, key, value):
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    behind = torch.arange(len(key))[:, None] - torch.arange(len(key))
    scores = layer.capped(torch.einsum("qhd,khd->hqk", query, key) * layer.scaling)
    scores = scores.masked_fill((behind < 0) | (behind >= (layer.window or len(key))), -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, len(key), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


# Query heads, key heads, the size of keys and of values; then the window.
HEADS = st.sampled_from([(9, 3, 64, 64), (7, 1, 32, 80), (2, 2, 10, 6), (4, 2, 96, 32)])
WINDOWS = st.sampled_from([None, 1, 5, 40])
BRANCHES = st.lists(
    st.tuples(st.integers(0, 1), st.integers(0, 70), st.integers(1, 50)), min_size=1, max_size=5
)


@DTYPES
@settings(max_examples=30)
@given(BRANCHES, HEADS, WINDOWS)
def test_attention_over_a_packed_row(dtype, branches, heads, window):
    row = pack([[root] * shared + [2 + index] * own for index, (root, shared, own) in enumerate(branches)])
    layer, (queries, keys, size, width) = Layer(0, 0.2, window, None), heads

    def plain(*parts):
        result = torch.zeros(len(row.ids), queries, width, dtype=torch.float64)
        for path in row.paths:
            result[path.places] = plain_attention(layer, *(part[path.places] for part in parts))
        return result

    inputs = [
        torch.randn(len(row.ids), *shape).to(dtype)
        for shape in ((queries, size), (keys, size), (keys, width))
    ]
    assert_same_function(
        lambda *parts: fused.KernelPackedPlan(row, CPU).attend(layer, *parts), plain, inputs, dtype
    )


@DTYPES
@pytest.mark.parametrize("plan", [fused.KernelPackedPlan, PackedPlan])
@pytest.mark.parametrize("window", [None, 5])
def test_attention_sinks_over_a_packed_row(dtype, plan, window):
    row = pack([[0] * 40 + [1] * 3, [0] * 40 + [2] * 4, [3] * 200])

    def plain(sinks, *parts):
        result, layer = torch.zeros(len(row.ids), 4, 16).double(), Layer(0, 0.3, window, None, sinks)
        for path in row.paths:
            result[path.places] = plain_attention(layer, *(part[path.places] for part in parts))
        return result

    def ours(sinks, *parts):
        return plan(row, CPU).attend(Layer(0, 0.3, window, None, sinks), *parts)

    parts = [torch.randn(len(row.ids), heads, 16).to(dtype) for heads in (4, 2, 2)]
    assert_same_function(ours, plain, [torch.tensor([-1.0, 0.3, 2.1, 4.7]), *parts], dtype)


@DTYPES
@pytest.mark.parametrize("kernel", [True, False])
@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=3),
    HEADS,
    WINDOWS,
    st.sampled_from(["", "cap", "sinks"]),
)
def test_attention_over_the_paged_cache(dtype, kernel, chunks, heads, window, extra):
    (queries, keys, size, width), cache = heads, KVCache(12)
    sinks = 2 * torch.randn(queries) if extra == "sinks" else None
    layer = Layer(0, 0.2, window, 2.0 if extra == "cap" else None, sinks)
    shapes = (queries, size), (keys, size), (keys, width)
    parts = [torch.randn(2, sum(chunks) + 1, *shape).to(dtype) for shape in shapes]
    tables, start, found = np.array([[7, 2, 9, 4, 1], [3, 11, 5, 10, 6]], np.int32), 0, []
    for count in [*chunks, 1]:
        positions = np.tile(np.arange(start, start + count), 2)
        step = Step(positions, positions, np.array([count] * 2), tables, [])
        plan = KernelPlan(cache, step) if kernel else PagedPlan(cache, StepTensors.of(step, CPU), step.counts)
        found.append(
            plan.attend(layer, *(part[:, start : start + count].flatten(0, 1) for part in parts)).unflatten(
                0, (2, -1)
            )
        )
        start += count
    for index in range(2):
        assert_close(
            torch.cat(found, 1)[index],
            plain_attention(layer, *(part[index].double() for part in parts)),
            dtype,
        )


def test_dithering_and_adding_give_torchs_very_bits(monkeypatch):
    weight, addend = torch.randn(700, 500), torch.randn(700, 500).bfloat16()
    found, expected = dither(weight, "w"), weight + addend
    monkeypatch.setattr(kernels, "_load", lambda: None)
    assert torch.equal(found, dither(weight, "w"))
    ops.add_into(weight, addend)
    assert torch.equal(weight, expected)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2"])
def test_without_numba_a_run_is_the_same_and_says_so_once(settings, tmp_path, monkeypatch, caplog, kind):
    model = tiny.save(tmp_path / kind, kind, hidden_size=256, intermediate_size=256, initializer_range=0.05)
    settings |= {"model": model, "optim": {"lr": 1e-5}}
    expected = train(settings, output=tmp_path / "fused")
    for name in [name for name in sys.modules if name.startswith("offbeat.kernels.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(kernels, "ops")
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(kernels, "_load", functools.cache(kernels._load.__wrapped__))
    assert_close_runs(train(settings), expected)
    assert caplog.text.count("without the fused CPU kernels") == 1 and "plain path" not in caplog.text
