import math

import pytest
import torch
from trajectories import answer

from offbeat.algorithms import Objective, Tokens, entropy, exact_kl
from offbeat.algorithms.loss import k3, ratio_of
from offbeat.algorithms.objective import normalisers
from offbeat.config import Algorithm
from offbeat.config.presets import PRESETS
from offbeat.errors import InputError
from offbeat.records import Group, Problem

RATIOS = torch.tensor([0.3, 0.5, 0.9, 1.5, 3.5])


def method(name="reinforce", **fields):
    return Objective(Algorithm.parse({"name": name, **fields}))


def group(rewards, lengths, truncated=()):
    pairs = enumerate(zip(lengths, rewards, strict=True))
    return Group(
        Problem("q"), [answer([5] * n, [-1.0] * n, r, [1], truncated=i in truncated) for i, (n, r) in pairs]
    )


@pytest.mark.parametrize(
    ("name", "first", "others"),
    [
        ("reinforce", 0.75, -0.25),
        ("grpo", 1.7320, -0.5773),
        ("rloo", 1, -0.3333),
        ("red-weight", 1.5878, -0.1947),
        ("reinforce++", 1.7320, -0.5773),
    ],
)
def test_worked_advantages(name, first, others):
    assert method(name).advantages([[1, 0, 0, 0]])[0] == pytest.approx([first, *[others] * 3], abs=1e-4)


def test_batch_standardising_uses_every_group():
    found = method("reinforce++").advantages([[1, 0, 0, 0], [1, 1, 1, 1]])
    assert found[0][0] == pytest.approx(0.75 / (math.sqrt(0.75 / 8) + 1e-6))
    assert found[1] == [0, 0, 0, 0]


def test_sample_std_as_in_trl():
    assert method("grpo", std="sample", std_eps=1e-4).advantages([[1, 0, 0, 0]])[0][0] == pytest.approx(
        0.75 / 0.5001
    )


def test_red_drop_keeps_one_negative_at_random():
    draws = [method("red-drop").advantages([[1, 0, 0, 0]], seed)[0] for seed in range(30)]
    assert all(draw[0] == 0.5 and sorted(draw[1:]) == [-0.5, 0, 0] for draw in draws)
    assert {draw.index(-0.5) for draw in draws} == {1, 2, 3}
    assert method("red-drop").advantages([[1, 1, 1, 0]])[0] == [0.25, 0.25, 0.25, -0.75]


@pytest.mark.parametrize("name", PRESETS)
def test_rounding_never_becomes_an_advantage(name):
    assert method(name).advantages([[0.9] * 7, [None] * 2, [1, None]]) == [[0.0] * 7, [0, 0], [0, 0]]
    computed = method(name).train_samples([group([0.9] * 7, [2] * 7)], 4, 1.0, 0)
    assert len(computed) == (7 if name in ("opmd", "asymre") else 0)


def test_no_reward_stays_out_of_the_baseline():
    assert method().advantages([[1, None, 0, 1]])[0] == pytest.approx([1 / 3, 0, -2 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("mask", "positive", "negative"),
    [
        ("none", [1, 1, 1, 1, 1], [1, 1, 1, 1, 1]),
        ("one-side", [1, 1, 1, 0, 0], [0, 0, 1, 1, 1]),
        ("two-side", [0, 0, 1, 0, 0], [0, 0, 1, 0, 0]),
        ("ring", [1, 0, 1, 0, 0], [0, 0, 1, 0, 1]),
    ],
)
def test_worked_masks(mask, positive, negative):
    assert method(mask=mask).loss.mask(RATIOS, torch.ones(5)).tolist() == positive
    assert method(mask=mask).loss.mask(RATIOS, -torch.ones(5)).tolist() == negative


ONE, IS = [1] * 5, RATIOS.tolist()


@pytest.mark.parametrize(
    ("name", "weights", "kept"),
    [
        *[(name, ONE, ONE) for name in ("reinforce", "red-weight", "red-drop", "rloo")],
        *[
            (name, IS, [1, 1, 1, 0, 0])
            for name in ("grpo", "rec-oneside-is", "reinforce++", "dr-grpo", "dapo", "mel")
        ],
        ("rec-oneside-nois", ONE, [1, 1, 1, 0, 0]),
        ("rec-twoside-is", IS, [0, 0, 1, 0, 0]),
        ("rec-twoside-nois", ONE, [0, 0, 1, 0, 0]),
        ("rec-ring-is", IS, [1, 0, 1, 0, 0]),
        ("rec-ring-nois", ONE, [1, 0, 1, 0, 0]),
        ("cispo", IS, ONE),
        ("opmd", (1 - 0.2 * RATIOS.log()).tolist(), ONE),
        ("asymre", [1.1] * 5, ONE),
    ],
)
def test_each_presets_gradient_on_a_positive_advantage(name, weights, kept):
    logp = (RATIOS.log() - 2).requires_grad_()
    loss, clipped = method(name).loss(
        Tokens(logp, torch.full((5,), -2.0), torch.ones(5), torch.ones(5), torch.zeros(5))
    )
    loss.backward()
    assert (-logp.grad).tolist() == pytest.approx(
        [w * k for w, k in zip(weights, kept, strict=True)], abs=1e-5
    )
    assert clipped.tolist() == [not k for k in kept]


def test_the_bounds_of_dapo_and_cispo():
    assert method("dapo").loss.mask(torch.tensor([1.27, 1.29]), torch.ones(2)).tolist() == [True, False]
    assert method("cispo").loss.importance(torch.tensor([4.0, 9.0]), torch.ones(2)).tolist() == [4, 5]


def test_the_ratios_exponent_is_clamped():
    tokens = Tokens(torch.tensor([0.0, -500.0]), torch.tensor([-500.0, 0.0]), *[torch.ones(2)] * 3)
    assert ratio_of(tokens).log().tolist() == pytest.approx([20, -20])


def test_worked_kl_and_entropy():
    half, skewed = torch.tensor([[0.5, 0.5, 0]]).log(), torch.tensor([[0.25, 0.75, 0]]).log()
    assert entropy(half).item() == pytest.approx(0.6931, abs=1e-4)
    assert exact_kl(half, skewed).item() == pytest.approx(0.1438, abs=1e-4)
    assert k3(torch.tensor(-2.0), torch.tensor(-1.0)).item() == pytest.approx(0.7183, abs=1e-4)


def test_normalisers():
    found = [normalisers(kind, [1, 3], 5) for kind in ("tokens", "completions", "max-tokens")]
    assert found == [[4, 4], [2, 6], [10, 10]]


def test_skipped_completions_still_count_in_n():
    targets = method().train_samples([group([1, 0], [1, 2]), group([1, 1], [3, 4])], 4, 1.0, 0)
    assert [(target.advantage, target.weight) for target in targets] == [(0.5, 0.1), (-0.5, 0.1)]


def test_truncated_completions_can_be_left_out():
    targets = method(skip_truncated=True).train_samples(
        [group([1, 0, 0, 0], [1, 2, 4, 4], {2, 3})], 4, 1.0, 0
    )
    assert [(target.advantage, target.weight) for target in targets] == [(0.75, 1 / 3), (-0.25, 1 / 3)]


def test_three_arms_converge_to_the_second_best():
    """A group that holds the arms in exactly the sampler's proportions gives the expected gradient."""
    arms = torch.tensor([0] * 3 + [1] * 6 + [2])
    advantage = torch.tensor(method().advantages([[[0, 0.8, 1][arm] for arm in arms]])[0])
    logits = torch.tensor([0.5, -1.0, 2.0], requires_grad=True)
    for _ in range(100):
        old = torch.tensor([0.3, 0.6, 0.1]).log()[arms]
        tokens = Tokens(logits.log_softmax(0)[arms], old, advantage, torch.full((10,), 0.1), torch.zeros(10))
        (gradient,) = torch.autograd.grad(method().loss(tokens)[0], logits)
        assert (-gradient).tolist() == pytest.approx([-0.174, 0.132, 0.042], abs=1e-6)
        logits.data -= gradient
    assert logits.softmax(0)[1] > 0.99


def test_the_shipped_example_plugs_in(pytestconfig):
    own = method(mask=f"{pytestconfig.rootpath}/examples/band.py:band", options={"width": 0.5})
    assert own.loss.mask(RATIOS, torch.ones(5)).tolist() == [0, 0, 1, 1, 0]


def test_own_functions_share_the_options():
    own = method(
        advantage=lambda rewards, shift: rewards - shift,
        weight=lambda ratio, advantage, power: ratio**power,
        options={"shift": 0.25, "power": 2},
    )
    assert own.advantages([[1, None, 0]]) == [[0.75, 0, -0.25]]
    assert own.loss.importance(torch.tensor([3.0]), torch.ones(1)).item() == 9


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": lambda ratio, advantage: True}, "algorithm.mask must return 3 values"),
        ({"mask": lambda ratio, advantage: 1 / 0}, "algorithm.mask failed with ZeroDivisionError"),
        ({"mask": lambda ratio, advantage: ratio, "options": {"wdth": 1}}, "options.wdth"),
        ({"weight": "absent.py:f"}, "there is no file absent.py"),
    ],
)
def test_a_slip_in_an_own_function_shows_at_once(fields, message):
    with pytest.raises(InputError, match=message):
        method(**fields)
