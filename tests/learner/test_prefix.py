"""What passes and samples share is computed once, and the gradient is that of each sample alone."""

import random
from itertools import chain

import families
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from runs_support import relative_error

from offbeat.algorithms import Loss
from offbeat.learner.prefix import common_prefix, runs
from offbeat.samples import TrainSample

SYSTEM = [3 + i % 31 for i in range(25)]


def samples():
    """Three groups follow a system message, and each one's completions agree on their first six tokens."""
    draws = random.Random(0)
    return [
        TrainSample(
            [*SYSTEM, 4 + group, 5],
            [7, 8, 9] * 2 + draws.choices(range(3, 40), k=size),
            None,
            size - 3.5,
            0.01,
        )
        for group in range(3)
        for size in (1, 2, 3, 7)
    ]


def gradient(learner):
    output = learner.forward_backward(samples(), Loss())
    return {name: weight.grad for name, weight in learner.policy.parameters.items()}, output.logprobs


@pytest.mark.parametrize(
    ("kind", "settings", "tolerance"),
    [
        ("qwen3", {}, 1e-5),
        ("qwen3", {"dtype": "bfloat16"}, 0.05),
        ("qwen3", {"optim.gradient_checkpointing": True}, 1e-5),
        ("qwen3", {"lora": {"rank": 2}}, 1e-5),
        ("gpt2", {}, 1e-5),
        ("gemma4", {}, 1e-4),
        ("gpt_oss", {}, 1e-4),
    ],
)
def test_a_system_message_and_agreeing_tokens_are_computed_once(kind, settings, tolerance):
    def built():
        return tiny.model(kind) if kind in tiny.KINDS else families.model(kind, wrapped=False)

    learner = tiny.learner_of(built(), **settings, **{"optim.micro_batch_tokens": 50})
    model, tokens, outputs = learner.policy.model, [], []
    model.module.get_input_embeddings().register_forward_hook(lambda _, x, __: tokens.append(x[0].numel()))
    model.module.get_output_embeddings().register_forward_hook(lambda _, x, __: outputs.append(len(x[0])))
    found, logprobs = gradient(learner)
    assert tokens[0] == len(SYSTEM) and len(tokens) > 2 and max(tokens[1:]) <= 25
    assert sum(outputs) < 0.7 * sum(len(one.token_ids) for one in samples())
    expected, plain = gradient(tiny.learner_of(built(), lora=settings.get("lora"), speed={"path": "plain"}))
    assert relative_error(found, expected) < tolerance
    assert [*chain(*logprobs)] == pytest.approx([*chain(*plain)], abs=10 * tolerance)


def test_the_worked_runs():
    assert runs([[5, 6, 7], [5, 6, 8], [9]], 1) == [([5, 6], 2), ([], 1)]
    long = [5, *[6] * 9]
    assert runs([[5, 4], long, long, [5, 7]], 1) == [([], 1), (long, 2), ([], 1)]


@given(st.lists(st.lists(st.integers(0, 1), max_size=6), max_size=8).map(sorted), st.integers(0, 3))
def test_every_pass_begins_with_its_runs_prefix_which_saves_more_than_it_costs(openings, cost):
    left = openings
    for prefix, count in runs(openings, cost):
        own, left = left[:count], left[count:]
        assert len(own) == count
        assert (prefix, count) == ([], 1) or (
            prefix == common_prefix(own) and len(prefix) * (count - 1) > cost
        )
    assert not left
