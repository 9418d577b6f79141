"""The recurrences over packed rows and over the engine's slots, against one sequence and one token at a time."""

import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat.inference.fused import KernelRecurrence
from offbeat.inference.states import SlotRecurrence, StateCache
from offbeat.learner.packed_recurrence import PackedRecurrence
from offbeat.learner.packing import pack
from offbeat.models.recurrence import DeltaInputs

CPU, HEADS, SIZE, WIDTH = torch.device("cpu"), 2, 6, 20


def random_inputs(tokens):
    torch.manual_seed(tokens)
    query, key = torch.nn.functional.normalize(torch.randn(2, tokens, HEADS, SIZE), dim=-1)
    decay, rate = torch.rand(2, tokens, HEADS)
    return [query, key, torch.randn(tokens, HEADS, WIDTH), -(decay**8) * 5, rate]


def plain_delta_rule(*inputs):
    return from_state(torch.zeros(HEADS, SIZE, WIDTH), *inputs)[0]


def from_state(state, *inputs):
    outputs = []
    for query, key, value, decay, rate in zip(*inputs, strict=True):
        state = state * decay.exp()[:, None, None]
        state = state + torch.einsum(
            "h,hk,hv->hkv", rate, key, value - torch.einsum("hk,hkv->hv", key, state)
        )
        outputs.append(torch.einsum("hk,hkv->hv", query, state))
    return torch.stack(outputs), state


def plain_convolution(inputs, weight):
    width = weight.shape[1]
    return torch.conv1d(inputs.T, weight[:, None], padding=width - 1, groups=len(weight)).T[: len(inputs)]


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 70), st.integers(0, 70)), min_size=1, max_size=4),
    st.integers(1, 4),
)
def test_no_state_leaks_between_the_sequences_of_a_row(branches, width):
    row = pack([[root] * shared + [2 + index] * own for index, (root, shared, own) in enumerate(branches)])
    recurrence, weight = PackedRecurrence(row, CPU), torch.randn(WIDTH, width, requires_grad=True)
    inputs = [part.requires_grad_() for part in random_inputs(len(row.ids))]
    whole = recurrence.delta_rule(0, DeltaInputs(*inputs))[:, 1] + recurrence.convolve(
        0, inputs[2][:, 0], weight
    )
    found, expected = torch.cat([whole[path.places] for path in row.paths]), []
    for path in row.paths:
        own = [part[path.places] for part in inputs]
        expected.append(plain_delta_rule(*own)[:, 1] + plain_convolution(own[2][:, 0], weight))
    incoming = torch.randn_like(found)
    sides = (
        (side, *torch.autograd.grad(side, [weight, *inputs], incoming))
        for side in (found, torch.cat(expected))
    )
    torch.testing.assert_close(*sides, atol=2e-4, rtol=1e-4)


def test_flash_linear_attention_is_given_each_branch_with_its_parents_state(monkeypatch):
    """Its kernels need a GPU, so the plain rule stands in for them, under the arguments of their release 0.6."""

    def chunk_gated_delta_rule(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens):
        assert (q.dtype, len(q), output_final_state) == (torch.bfloat16, 1, True)
        runs = [part[0].float().split(cu_seqlens.diff().tolist()) for part in (q * scale, k, v, g, beta)]
        states = torch.zeros(len(runs[0]), HEADS, SIZE, WIDTH) if initial_state is None else initial_state
        outputs, states = zip(*(from_state(*run) for run in zip(states, *runs, strict=True)), strict=True)
        return torch.cat(outputs)[None], torch.stack(states)

    module = types.SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    monkeypatch.setattr("offbeat.learner.packed_recurrence._has_flash_linear_attention", lambda: True)
    row = pack([[1] * 5 + [2, 2, 3], [1] * 5 + [2, 2, 4, 4], [1] * 3 + [5] * 4, [6] * 4, [6, 7]])
    inputs = [part.bfloat16().float().requires_grad_() for part in random_inputs(len(row.ids))]
    ours, own = (
        PackedRecurrence(row, CPU, narrow).delta_rule(0, DeltaInputs(*inputs)) for narrow in (True, False)
    )
    torch.testing.assert_close(ours, own)
    gradients = (torch.autograd.grad(side.square().sum(), inputs) for side in (ours, own))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("kind", [SlotRecurrence, KernelRecurrence])
@settings(max_examples=12)
@given(
    st.lists(st.tuples(*[st.sampled_from([1, 1, 2, 9, 70])] * 3), min_size=1, max_size=3), st.integers(1, 4)
)
def test_slots_carry_each_sequence_from_step_to_step(kind, steps, width):
    cache, weight, steps = StateCache(), torch.randn(WIDTH, width), np.array(steps)
    sequences, found = [random_inputs(int(total)) for total in steps.sum(0)], []
    cache.grow(5)
    for counts, ends in zip(steps, steps.cumsum(0), strict=True):
        spans = list(map(slice, ends - counts, ends))
        inputs = [
            torch.cat([one[i][span] for one, span in zip(sequences, spans, strict=True)]) for i in range(5)
        ]
        recurrence = kind(cache, torch.tensor([4, 1, 2]), counts)
        output = recurrence.delta_rule(0, DeltaInputs(*inputs))[:, 1]
        found.append((output + recurrence.convolve(0, inputs[2][:, 0], weight)).split(counts.tolist()))
    for own, parts in zip(sequences, zip(*found, strict=True), strict=True):
        expected = plain_delta_rule(*own)[:, 1] + plain_convolution(own[2][:, 0], weight)
        torch.testing.assert_close(torch.cat(parts), expected, atol=1e-4, rtol=1e-4)
