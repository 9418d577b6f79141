import torch
from hypothesis import given
from hypothesis import strategies as st

from offbeat.learner.packed_attention import PackedPlan
from offbeat.learner.packing import pack, shared_length, split
from offbeat.models.attention import Layer

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=8)


@given(SEQUENCES)
def test_each_distinct_prefix_is_in_the_row_once(sequences):
    row = pack(sequences)
    assert len(row.ids) == len({tuple(s[:n]) for s in sequences for n in range(1, len(s) + 1)})
    for sequence, path in zip(sequences, row.paths, strict=True):
        assert row.ids[path.places].tolist() == sequence
        assert row.positions[path.places].tolist() == list(range(len(sequence)))


@given(SEQUENCES, st.integers(1, 30))
def test_rows_hold_every_sequence_within_the_budget(sequences, budget):
    rows = split(sequences, budget)
    assert sorted(index for row in rows for index in row) == list(range(len(sequences)))
    for row in ([sequences[index] for index in row] for row in rows):
        prefix = shared_length(min(row), max(row))
        assert len(pack(row).ids) <= budget + (prefix if 2 * prefix > budget else 0)


def test_a_prompt_longer_than_the_budget_is_still_computed_once():
    group = [[7] * 4000 + [index] * 32 for index in range(8)]
    assert split([*group, [9] * 5], 750) == [list(range(8)), [8]]
    assert split([[7] * 100 + [index] * 300 for index in range(4)], 750) == [[0, 1], [2, 3]]


def plain_attention(layer, query, key, value):
    """The last queries of one sequence, against all its keys."""
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = layer.capped(torch.einsum("qhd,khd->hqk", query, key) * layer.scaling)
    behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    scores = scores.masked_fill((behind < 0) | (behind >= (layer.window or len(key))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def assert_attends_plainly(plan_type, sequences, layer):
    row, draws = pack(sequences), torch.Generator().manual_seed(0)
    parts = [torch.randn(len(row.ids), heads, 4, generator=draws) for heads in (4, 2, 2)]
    found = plan_type(row, torch.device("cpu")).attend(layer, *parts)
    for path in row.paths:
        expected = plain_attention(layer, *(part[path.places] for part in parts))
        torch.testing.assert_close(found[path.places], expected)


@given(SEQUENCES, st.sampled_from([None, 1, 3]), st.sampled_from([None, 0.5]))
def test_row_attention_is_attention_on_each_sequence_alone(sequences, window, softcap):
    assert_attends_plainly(PackedPlan, sequences, Layer(0, 0.4, window, softcap))


def test_very_unequal_lengths():
    prompt = [7] * 30
    assert_attends_plainly(
        PackedPlan, [prompt + [n] * n for n in (1, 2, 10, 50, 200, 210)], Layer(0, 0.4, None, None)
    )
