"""`sync_interval: auto` and `data.order: signal`, which both follow what a run has seen."""

import collections
import itertools

import pytest
from runs_support import train

from offbeat.config import load_config
from offbeat.errors import InputError
from offbeat.methods.order import Order, PromptFilter, skip_probability
from offbeat.records import Problem, Prompt
from offbeat.trainer.schedule import DRIFT_BOUND, AutoSchedule, next_interval


@pytest.mark.parametrize(
    ("interval", "share", "expected"),
    [
        (8, 0.4, 16),
        (8, 0.8, 8),
        (8, 2, 4),
        (8, 1.01, 7),
        (8, 99, 1),
        (1, 2, 1),
        (1, 0, 2),
        (20, 0, 32),
        (8, None, 8),
    ],
)
def test_the_rule(interval, share, expected):
    assert next_interval(interval, share and share * DRIFT_BOUND) == expected


def versions_under(drift_per_step, steps, offset=0, resume_at=None):
    auto, versions, history = AutoSchedule(offset), [], []
    for step in range(steps):
        auto = AutoSchedule(offset) if step == resume_at else auto
        versions += [step for _ in auto.steps_to_sample(step, len(versions), steps, history)]
        stale = step - versions[step]
        history.append(
            {"step": step, "staleness": stale, "sampler_drift": stale * drift_per_step(step) * DRIFT_BOUND}
        )
    return versions


def test_the_interval_grows_until_the_drift_nears_the_bound_and_falls_when_it_passes_it():
    versions = versions_under(lambda step: 0.1 if step < 23 else 0.5, 39)
    assert [len(list(same)) for _, same in itertools.groupby(versions)] == [1, 2, 4, 8, 8, 8, 2, 2, 2, 2]
    assert versions_under(lambda _: 0.1, 9, offset=1) == [0, 0, 1, 1, 3, 3, 3, 3, 7]
    for step in range(39):
        assert versions_under(lambda step: 0.1 if step < 23 else 0.5, 39, resume_at=step) == versions


def test_a_higher_rate_gets_shorter_intervals_and_each_is_logged(settings, tmp_path):
    settings |= {"steps": 15, "schedule": {"sync_interval": "auto"}, "log": {"kl_share": 0}}
    slow, fast = (train(settings, optim={"lr": lr}, output=str(tmp_path / str(lr))) for lr in (1e-6, 3e-2))
    assert [row["sync_interval"] for row in slow.metrics] == [1, 2, 2, *[4] * 4, *[8] * 8]
    assert [row["staleness"] for row in slow.metrics] == [0, *range(2), *range(4), *range(8)]
    assert max(row["sync_interval"] for row in fast.metrics) == 2
    assert (
        slow.metrics[-1]["sampler_drift"]
        < 0.01
        < DRIFT_BOUND
        < max(row["sampler_drift"] or 0 for row in fast.metrics)
    )


@pytest.mark.parametrize(("typed", "expected"), [("auto", "auto"), ("4", 4), (4.0, 4)])
def test_an_interval_is_a_number_or_auto(typed, expected):
    assert load_config({"schedule.sync_interval": typed}).schedule.sync_interval == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule.sync_interval": "atuo"}, "a whole number or auto"),
        ({"schedule.sync_interval": 0}, "at least 1"),
        ({"data.order": "signal", "algorithm": "sft"}, "Set it to shuffled"),
        ({"data.order": "signal", "data.rollouts": "r.jsonl"}, "Set it to shuffled"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_config(settings)


def test_prompts_are_skipped_by_their_streak_and_each_source_keeps_its_share():
    assert [skip_probability(n) for n in (0, 1, 2, 10**6)] == [0, 0.5, 0.75, 0.95]
    config = load_config({"data.mix": {"a": "a.csv", "b": "b.csv"}, "rollout.prompts": 4})
    order = Order(config, [Prompt(Problem("", source=name), []) for name in "aaabb"])
    skipping = PromptFilter({"streaks": {"1": 1, "2": 99, "3": 99, "4": 99}})
    counts = collections.Counter(one for step in range(1000) for one in order.of_step(step, skipping))
    assert counts[3] + counts[4] == 2000
    assert [counts[1] / counts[0], counts[2] / counts[0]] == pytest.approx([0.5, 0.05], abs=0.03)


def mixed_only_on_some(completions, prompts, **_):
    """Problems 0 to 2 have a signal, the reward fails on 3, and the rest are always wrong."""
    numbers = [int(prompt.split()[2]) for prompt in prompts]
    return [None if n == 3 else float(n < 3 and index % 2) for index, n in enumerate(numbers)]


@pytest.mark.usefixtures("fakes")
def test_after_the_first_epoch_the_prompts_with_a_signal_come_more_often(settings, tmp_path):
    settings |= {"reward": mixed_only_on_some, "steps": 20, "log": {"kl_share": 0}}
    settings["rollout"] = {"prompts": 5, "group_size": 2, "max_tokens": 2}
    plain, signal = (
        train(settings, **{"data.order": order}, output=str(tmp_path / order))
        for order in ("shuffled", "signal")
    )
    assert all(list(plain.rollouts(step)) == list(signal.rollouts(step)) for step in (0, 1))
    skipped = [row["prompts_skipped"] for row in signal.metrics]
    assert skipped[:2] == [0, 0] and sum(skipped) > 50 and "prompts_skipped" not in plain.metrics[0]
    counts = collections.Counter(int(row["prompt"].split()[2]) for row in signal.rollouts())
    assert min(counts[n] for n in range(4)) > 2 * max(counts[n] for n in range(4, 10))
