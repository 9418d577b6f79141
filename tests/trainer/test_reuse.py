"""`schedule.reuse`: which groups are used again, what that does to the weights, and stopping between its updates."""

import collections
import os
import signal

import pytest
from fakes import FakeLearner
from hypothesis import given
from hypothesis import strategies as st
from runs_support import assert_same_run, train

import offbeat
from offbeat.config import load_config
from offbeat.errors import InputError, Interrupted, RunError
from offbeat.records import Batch
from offbeat.trainer import launch, loop
from offbeat.trainer.replay import LONGEST_WAIT, Replay, update_size


def replayed(groups_by_step, size, reuse):
    replay, found = Replay(), []
    for step, groups in enumerate(groups_by_step):
        replay.add(Batch(step, step, []), groups)
        found.append([batch.groups for batch in replay.batches(step, size, reuse)])
    return found


def test_groups_wait_for_a_full_batch_and_take_turns():
    found = replayed(["a", "bc", "", "d"], size=2, reuse=3)
    assert [["".join(batch) for batch in step] for step in found] == [[], ["ab", "ca"], ["bc"], []]


@given(st.lists(st.integers(0, 4), max_size=30), st.integers(2, 5))
def test_no_group_is_used_too_often_too_late_or_in_a_small_batch(counts, reuse):
    found = replayed([[(step, i) for i in range(n)] for step, n in enumerate(counts)], 4, reuse)
    uses = collections.Counter(group for step in found for batch in step for group in batch)
    assert max(uses.values(), default=0) < reuse
    for step, batches in enumerate(found):
        assert len(batches) < reuse
        assert all(len(set(batch)) == 4 and step - min(batch)[0] < LONGEST_WAIT for batch in batches)


def test_a_large_batch_with_few_signals_is_reused_in_updates_of_eight(settings, fakes, monkeypatch):
    sizes, learn_again = [], loop.learn_again

    def counting(batches, *rest):
        batches = list(batches)
        sizes.extend(len(batch.groups) for batch in batches)
        return learn_again(batches, *rest)

    def three_groups_differ(completions, **columns):
        return [float(at < 12 and at % 4 == 0) for at in range(len(completions))]

    monkeypatch.setattr(loop, "learn_again", counting)
    settings["rollout"]["prompts"] = 10
    run = train(settings, reward=three_groups_differ, steps=3, schedule={"reuse": 3})
    assert [row["updates"] for row in run.metrics] == [1, 1, 3] and sizes == [8, 8]


@pytest.mark.parametrize(("fresh", "prompts", "size"), [(2, 32, 8), (20, 32, 20), (2, 4, 4), (0, 1, 1)])
def test_a_further_update_is_never_smaller_than_the_steps_own(fresh, prompts, size):
    assert update_size(fresh, prompts) == size


def test_a_further_update_has_the_groups_own_advantages_and_old_logprobs(settings, fakes, monkeypatch):
    calls, forward_backward = [], FakeLearner.forward_backward
    monkeypatch.setattr(
        FakeLearner, "forward_backward", lambda *all: calls.append(all[1]) or forward_backward(*all)
    )
    run = train(settings, steps=6, schedule={"reuse": 3})
    updates, first_seen = [row["updates"] for row in run.metrics], set()
    assert len(calls) == sum(updates) > 8 and max(updates) == 3
    for count in updates:
        first, *further = [
            {(*one.prompt_ids, *one.token_ids, *one.old_logprobs, one.advantage) for one in calls.pop(0)}
            for _ in range(count)
        ]
        first_seen |= first
        assert all(samples and samples <= first_seen for samples in further)


@pytest.mark.parametrize("failing", [False, True])
def test_a_run_that_stops_between_the_updates_of_a_step_resumes_exactly(
    settings, fakes, monkeypatch, failing
):
    settings |= {"steps": 6, "schedule": {"reuse": 3}, "checkpoint": {"every": 2}}
    whole = train(settings, output=settings["output"] + "-unbroken")
    step = next(row["step"] for row in whole.metrics[2:] if row["updates"] > 1)
    countdown, forward_backward = (
        [sum(row["updates"] for row in whole.metrics[:step]) + 2],
        FakeLearner.forward_backward,
    )

    def stopping(*given):
        countdown[0] -= 1
        if not countdown[0]:
            if failing:
                raise RunError("Out of memory.")
            os.kill(os.getpid(), signal.SIGINT)
        return forward_backward(*given)

    monkeypatch.setattr(FakeLearner, "forward_backward", stopping)
    with pytest.raises(RunError if failing else Interrupted):
        train(settings)
    assert len(offbeat.Run(settings["output"]).metrics) == step + (not failing)
    assert_same_run(launch.resume(settings["output"]), whole)


@pytest.mark.parametrize("key", ["num_iterations", "ppo_epochs"])
def test_other_trainers_names_point_here(key):
    with pytest.raises(InputError, match=r"schedule\.reuse"):
        load_config({key: 4})
