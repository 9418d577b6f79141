"""`schedule.max_staleness` with real workers."""

import collections
import os
import signal

import pytest
from runs_support import assert_same_run, train

from offbeat.errors import Interrupted
from offbeat.trainer import launch

pytestmark = pytest.mark.slow_cluster


@pytest.fixture
def settings(settings):
    settings["rollout"] = {"prompts": 3, "group_size": 2, "max_tokens": 80}
    return settings | {"steps": 7, "schedule": {"max_staleness": 3}, "optim": {"lr": 1e-3}}


def test_single_turns_go_on_under_new_weights_and_resume_exactly(settings, watch, tmp_path):
    settings["cluster"] = {"samplers": 2, "learners": 1}
    whole = train(settings, output=tmp_path / "whole")
    assert any("versions" in line for line in whole.rollouts())
    assert max(row["staleness"] for row in whole.metrics) <= 3
    watch.actions = {0: lambda: os.kill(os.getpid(), signal.SIGTERM)}
    with pytest.raises(Interrupted, match="from step 1"):
        train(settings, watch)
    assert_same_run(launch.resume(settings["output"]), whole)


@pytest.mark.parametrize("colocate", [False, True])
def test_episodes_survive_a_lost_sampler_and_each_is_learned_from_once(settings, watch, tmp_path, colocate):
    class Game:
        def reset(self, seed):
            return str(seed), {}

        def step(self, action):
            return "again", len(action) % 2, False, False, {}

    del settings["data"], settings["reward"]
    settings |= {"gym": Game, "rollout.turn_tokens": 20, "rollout.max_turns": 2, "eval.limit": 2}
    watch.actions = {1: lambda: watch.workers("EngineWorker")[0].kill()}
    run = train(settings, watch, cluster={"colocate": colocate})
    alone = train(settings, schedule={"max_staleness": 0}, output=tmp_path / "alone")
    found, expected = (collections.Counter(line["prompt"] for line in one.rollouts()) for one in (run, alone))
    assert found == expected and max(row["staleness"] for row in run.metrics) in (1, 2, 3)
    watch.assert_nothing_left()
