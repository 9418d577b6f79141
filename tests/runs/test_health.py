import numpy as np
import pytest

from offbeat.config import Config
from offbeat.runs.health import diagnose, review

CONFIG = Config(rollout={"prompts": 4}, steps=1500)


def steps(**columns):
    rows = zip(*columns.values(), strict=True)
    return [{"step": step, **dict(zip(columns, row, strict=True))} for step, row in enumerate(rows)]


def simulate(skill, seed):
    """Four prompts a step, each of them mostly easy or mostly hard, as real ones are."""
    generator, skill = np.random.default_rng(seed), np.asarray(skill)[:, None]
    right = generator.binomial(8, generator.beta(skill, 1 - skill, size=(len(skill), 4)))
    mixed = (right > 0) & (right < 8)
    return steps(reward=(right.mean(1) / 8).tolist(), signal_fraction=mixed.mean(1).tolist())


@pytest.mark.parametrize("skill", [[0.1] * 1500, [0.5] * 1500, np.linspace(0.15, 0.85, 1500)])
def test_noise_raises_no_warning(skill):
    assert review(simulate(skill, seed=0), [], CONFIG) == []


def test_a_collapse_is_seen_and_remembered_after_recovery():
    metrics = simulate([0.6] * 60 + [0.08] * 40 + [0.6] * 40, seed=0)
    assert "optim.lr" in diagnose(metrics[:100], CONFIG)["collapse"]
    assert diagnose(metrics, CONFIG) == {}
    [finding] = review(metrics, [], CONFIG)
    assert 60 < finding.first_step < 85
    assert not finding.holds_at_end


def test_evaluation_shows_a_collapse_that_the_reward_hides():
    evals = [
        {"version": 0, "eval/a/accuracy": 0.6, "eval/a/accuracy_low": 0.5},
        {"version": 20, "eval/a/accuracy": 0.1, "eval/a/accuracy_high": 0.2},
    ]
    assert [finding.kind for finding in review(steps(reward=[0.5] * 20), evals, CONFIG)] == ["collapse"]


@pytest.mark.parametrize(("reward", "advice"), [(0.0, "rollout.group_size"), (1.0, "harder")])
def test_no_signal_waits_for_evidence_and_tells_hard_from_easy(reward, advice):
    metrics = steps(reward=[reward] * 8, signal_fraction=[0.0] * 8)
    assert diagnose(metrics[:2], CONFIG) == {}
    assert advice in diagnose(metrics, CONFIG)["no_signal"]
    assert "no_signal" in diagnose(metrics[:2], Config(steps=2))


def test_one_lucky_reward_does_not_put_the_warning_off():
    config = Config(rollout={"prompts": 8, "group_size": 8}, tools=[len])
    start = {"reward": [1 / 64, 0], "signal_fraction": [1 / 8, 0], "tools/calls": [2 / 64, 1 / 64]}
    found = diagnose(steps(**start), config)
    assert "94%" in found["no_signal"] and "3 calls in the last 128" in found["unused_tools"]
    assert diagnose(steps(**start | {"signal_fraction": [1 / 8] * 2, "tools/calls": [0.1] * 2}), config) == {}


def test_failures_are_not_taken_for_a_solved_task():
    columns = {"reward": [1.0] * 8, "signal_fraction": [0.0] * 8}  # as under on_error=skip
    found = diagnose(steps(**columns, reward_errors=[24] * 8), CONFIG)
    assert "75%" in found["failures"] and "harder" not in found["no_signal"]
    assert "failures" not in diagnose(steps(**columns, reward_errors=[1] * 8), CONFIG)


@pytest.mark.parametrize(("calls", "errors", "warns"), [(2, 2, True), (2, 0.5, False), (0, 0, False)])
def test_tools_that_hardly_work(calls, errors, warns):
    metrics = steps(**{"tools/calls": [calls] * 3, "tools/errors": [errors] * 3})
    assert ("tool_errors" in diagnose(metrics, CONFIG)) == warns


def test_truncation():
    assert "rollout.max_tokens" in diagnose(steps(truncated_fraction=[1.0]), CONFIG)["truncation"]
    assert diagnose(steps(truncated_fraction=[0.6, 0.2]), CONFIG) == {}


def test_the_sampler_gap_allows_for_bfloat16_and_for_stale_steps():
    assert diagnose(steps(sampler_gap=[0.03] * 5), CONFIG) == {}
    assert "dtype" in diagnose(steps(sampler_gap=[0.4] + [None] * 19), CONFIG)["sampler_gap"]


def test_missing_values_are_no_warning():
    assert diagnose([], CONFIG) == diagnose(steps(reward=[None, float("nan")] * 40), CONFIG) == {}
