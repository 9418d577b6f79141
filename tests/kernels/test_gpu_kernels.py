"""The Triton kernels against plain torch: on the GPU if there is one, and otherwise in Triton's interpreter."""

import contextlib
import types

import numpy as np
import pytest
import torch
from interpreter import interpreting

pytest.importorskip("triton")

from offbeat.inference.gpu import GpuPagedPlan
from offbeat.inference.kv_cache import KVCache, StepTensors
from offbeat.inference.sampling import draw
from offbeat.inference.scheduler import Step
from offbeat.kernels.gpu import ops
from offbeat.learner.gpu import GpuPackedPlan, tiles_of
from offbeat.learner.packing import pack
from offbeat.models.attention import Layer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
# Each has a window, a cap, sinks, and the sizes of keys and values. Six heads share two key heads.
LAYERS = pytest.mark.parametrize(
    ("window", "cap", "sinks", "sizes"), [(None, None, False, (32, 32)), (37, 2.0, True, (24, 8))]
)


@pytest.fixture(autouse=True)
def _device(monkeypatch):
    if DEVICE.type == "cpu":
        properties = types.SimpleNamespace(multi_processor_count=4)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    with interpreting() if DEVICE.type == "cpu" else contextlib.nullcontext():
        yield


def inputs(tokens, sizes, sinks, dtype):
    draws = torch.Generator().manual_seed(0)
    shapes = (6, sizes[0]), (2, sizes[0]), (2, sizes[1])
    parts = [torch.randn(tokens, *shape, generator=draws).to(DEVICE, dtype) for shape in shapes]
    return parts, 2 * torch.randn(6, generator=draws).to(DEVICE) if sinks else None


def plain_attention(layer, query, key, value):
    """One sequence, in fp64."""
    key, value = (part.double().repeat_interleave(3, 1) for part in (key, value))
    scores = layer.capped(torch.einsum("qhd,khd->hqk", query.double(), key) * layer.scaling)
    behind = torch.arange(len(key), device=DEVICE)[:, None] - torch.arange(len(key), device=DEVICE)
    scores = scores.masked_fill((behind < 0) | (behind >= (layer.window or len(key))), -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.double()[:, None, None].expand(-1, len(key), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


def error(found, expected):
    return float((found.detach() - expected.detach()).norm() / expected.detach().norm())


@DTYPES
@LAYERS
def test_prefill_in_chunks_and_decoding_over_scattered_blocks(dtype, tolerance, window, cap, sinks, sizes):
    tables, firsts = np.array([[5, 2, 7, 9], [1, 0, 0, 0], [8, 3, 0, 0]]), np.array([0, 99, 104])
    parts, sinks = inputs(138, sizes, sinks, dtype)
    layer, cache, done = Layer(0, 0.3, window, cap, sinks), KVCache(10), np.zeros(3, int)
    expected = torch.cat(
        [plain_attention(layer, *one) for one in zip(*(p.split([99, 5, 34]) for p in parts), strict=True)]
    )
    for counts in np.array([[45, 2, 31], [52, 1, 1], [1, 1, 1], [1, 1, 1]]):
        positions = np.concatenate([np.arange(*span) for span in zip(done, done + counts, strict=True)])
        step = StepTensors.of(Step(positions, positions, counts, tables, []), DEVICE)
        tokens, done = positions + np.repeat(firsts, counts), done + counts
        found = GpuPagedPlan(cache, step, counts).attend(layer, *(part[tokens] for part in parts))
        assert found.dtype == dtype and error(found, expected[tokens]) < tolerance


@DTYPES
@LAYERS
def test_a_packed_row_and_its_gradient(dtype, tolerance, window, cap, sinks, sizes):
    row = pack([[1] * 50 + [2] * 85, [1] * 50 + [3] * 9, [1] * 50 + [3] * 4 + [4], [1] * 20, [5] * 11])
    parts, sinks = inputs(len(row.ids), sizes, sinks, dtype)
    leaves = [leaf.requires_grad_() for leaf in (*parts, sinks) if leaf is not None]
    layer = Layer(0, 0.3, window, cap, sinks)
    found = GpuPackedPlan(row, DEVICE).attend(layer, *parts)
    expected = torch.zeros_like(found, dtype=torch.float64)
    for path in row.paths:
        expected[path.places] = plain_attention(layer, *(part[path.places] for part in parts))
    weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(1)).to(found)
    gradients = (torch.autograd.grad((side * weights).sum(), leaves) for side in (found, expected))
    assert error(found, expected) < tolerance
    assert max(error(*pair) for pair in zip(*gradients, strict=True)) < tolerance


def test_tiles_that_no_query_sees_are_left_out():
    row = pack([[1] * 4 + [2] * 8, [1] * 4 + [3] * 4])
    for window, seen in ((99, [[0], [0, 1], [0, 1, 2], [0, 3]]), (2, [[0], [0, 1], [1, 2], [0, 3]])):
        starts, tiles = tiles_of(row, 4, window)[2:4]
        assert [part.tolist() for part in np.split(tiles, starts[1:-1])] == seen


def test_heads_too_wide_for_the_row_kernels_go_to_torch(monkeypatch):
    monkeypatch.delattr(ops, "attend_row")
    parts, layer = inputs(9, (272, 272), False, torch.float32)[0], Layer(0, 0.05, None, None)
    assert (
        error(GpuPackedPlan(pack([[1] * 9]), DEVICE).attend(layer, *parts), plain_attention(layer, *parts))
        < 1e-5
    )


def test_scores_in_the_thousands_are_not_rounded_to_bf16():
    (query, key, value), layer = inputs(20, (16, 16), False, torch.bfloat16)[0], Layer(0, 1.0, None, None)
    query[..., 0], key[..., 0] = 64, 64
    found = GpuPackedPlan(pack([[1] * 20]), DEVICE).attend(layer, query, key, value)
    assert error(found, plain_attention(layer, query, key, value)) < 1e-2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_draws_are_those_of_torch(dtype):
    logits = 3 * torch.randn(8, 9001, generator=torch.Generator().manual_seed(0))
    logits[0, [5000, 5001, 8500]] = 20  # a greedy draw takes the first of equals
    logits[1:3, :4100], logits[1:3, 4104:] = -torch.inf, -torch.inf
    settings = torch.tensor([[0, 1, 1, 0.5, 0.7, 1, 1.3, 2], [0.9, 1e-16, 1, 0.2, 0.4, 0.6, 0.8, 0.99]])
    logits, settings = logits.to(DEVICE, dtype), settings.to(DEVICE)
    tokens, logprobs = ops.draw(logits, settings.T.contiguous()).T
    expected = draw(logits.float(), *settings)
    assert tokens.tolist() == expected[0].tolist() and tokens[:3].tolist() == [5000, 4100, 4103]
    torch.testing.assert_close(logprobs, expected[1])


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_show_in_the_log_prob(fault):
    logits = torch.tensor([[0.0, fault, 1.0]] * 2, device=DEVICE)
    drawn = ops.draw(logits, torch.tensor([[0.0, 0.5], [1.0, 0.5]], device=DEVICE))
    assert not drawn[:, 1].isfinite().any()
