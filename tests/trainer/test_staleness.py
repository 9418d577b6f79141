"""`schedule.max_staleness`: the weights change while episodes go on."""

import asyncio
import collections
import itertools
import os
import random
import signal
import statistics
import threading

import pytest
import tiny
import torch
from runs_support import assert_same_run, stored, train

from offbeat.config import load_config
from offbeat.envs.episodes import call
from offbeat.envs.overlapping import OverlappingRunner
from offbeat.errors import InputError, Interrupted, RunError
from offbeat.trainer import launch
from offbeat.trainer.progress import Progress
from offbeat.usercode import Caller

PATIENCE = 30  # seconds, after which a test that would hang fails


@pytest.fixture
def settings(settings):
    settings["rollout"] = {"prompts": 3, "group_size": 2, "max_tokens": 40}
    return settings | {"steps": 6, "schedule": {"max_staleness": 2}}


def versions(line):
    return line.get("versions") or [line["version"]] * len(line["token_ids"])


def learned(run):
    return sorted((line["prompt_ids"], line["token_ids"]) for line in run.rollouts())


def assert_within_bound(run, bound):
    for row in run.metrics:
        lines = [line for line in run.rollouts(row["step"]) if line["token_ids"]]
        assert all(
            line["version"] == min(versions(line)) and max(versions(line)) <= row["step"] for line in lines
        )
        assert row["staleness"] == row["step"] - min(line["version"] for line in lines) <= bound


class Acting(Progress):
    def __init__(self, actions):
        self.actions = actions

    def on_step(self, metrics):
        self.actions.pop(metrics["step"], lambda: None)()


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_the_problems_and_lengths_that_are_learned_from_are_those_of_an_on_policy_run(
    settings, tmp_path, path
):
    """At rate 0 even the tokens are the same, so no long answer can have been dropped or cut."""
    settings |= {"optim": {"lr": 0}, "speed": {"path": path}, "steps": 4, "log": {"kl_share": 0}}
    settings["rollout"]["max_tokens"] = 40 if path == "auto" else 4
    run, on_policy = train(settings), train(settings, schedule={"max_staleness": 0}, output=tmp_path / "on")
    assert learned(run) == learned(on_policy)
    assert_within_bound(run, 2)
    assert [row["staleness"] for row in on_policy.metrics] == [0] * 4
    if path == "auto":  # the plain engine draws a whole request at once
        longest = [
            sorted(
                max(len(one["token_ids"]) for one in group) for _, group in itertools.groupby(lines, _group)
            )
            for lines in map(run.rollouts, range(3))
        ]
        ends = list(itertools.chain(*longest))
        assert ends == sorted(ends) and ends[0] < ends[-1], "a step takes the first groups to finish"


def _group(line):
    return line["group"]


def test_each_token_has_the_log_prob_of_its_version_and_the_gap_covers_only_the_present_one(settings):
    run = train(
        settings, optim={"lr": 1e-2}, checkpoint={"every": 1, "keep": 9}, log={"kl_share": 1}, steps=5
    )
    models = [tiny.model() for _ in range(5)]
    for version in range(1, 5):
        models[version].load_state_dict(stored(run.path / f"checkpoints/step-{version:06d}", "weights"))
    mixed = 0
    for row in run.metrics:
        drifts, lines = [], list(run.rollouts(row["step"]))
        for line in lines:
            with torch.no_grad():
                ids = line["prompt_ids"], line["token_ids"]
                under = {v: tiny.reference_logprobs(models[v], *ids) for v in {*versions(line), row["step"]}}
            expected = [float(under[version][at]) for at, version in enumerate(versions(line))]
            assert line["logprobs"] == pytest.approx(expected, abs=1e-3)
            drifts += (under[row["step"]] - torch.tensor(line["logprobs"])).abs().tolist()
        assert ("sampler_gap" in row) == any(row["step"] in versions(line) for line in lines)
        if "sampler_gap" in row and row["staleness"]:
            mixed += 1
            assert row["sampler_gap"] < 1e-3 and statistics.fmean(drifts) > 1e-2
    assert mixed and any("versions" in line for line in run.rollouts())
    assert_within_bound(run, 2)


EVERYTHING = {
    "algorithm": {"name": "dapo", "refill_tries": 1},
    "mel": {"max_tokens": 8},
    "data.order": "signal",
    "schedule.reuse": 2,
}


class StoppingInStep2(Progress):
    """It stops the run in the middle of its first sampling from step 2 on."""

    done = decoded = 0

    def on_step(self, metrics):
        self.done += 1

    def on_activity(self, text):
        self.activity = text

    def on_tokens(self, count):
        self.decoded += self.done >= 2 and self.activity == "sampling"
        if self.decoded == 2:
            ctrl_c()


@pytest.mark.parametrize("more", [{}, EVERYTHING | {"lora": {"rank": 2}, "rollout.max_tokens": 12}])
def test_single_turns_resume_exactly_from_mid_sampling_whatever_is_evaluated(settings, tmp_path, more):
    settings |= more | {"data.holdout": 0.2, "eval.max_tokens": 2, "steps": 5}
    with pytest.raises(Interrupted, match=r"from step [23]"):
        train(settings, StoppingInStep2(), eval={"every": 1})
    again, whole = launch.resume(settings["output"]), train(settings, output=tmp_path / "whole")
    assert_same_run(again, whole, evals=False)
    assert_within_bound(again, 2)
    if more:
        assert list(whole.lessons()) and any(row["updates"] > 1 for row in whole.metrics)
    else:
        assert any(min(versions(line)) < 2 <= max(versions(line)) for line in again.rollouts())


@pytest.mark.usefixtures("fakes")
def test_the_time_that_a_judge_takes_changes_nothing_in_a_run_or_its_resumes(settings, tmp_path):
    delays = random.Random(0)

    async def judge(completions, **_):
        await asyncio.sleep(delays.random() / 200)
        return [float(text[:1] < "h") for text in completions]

    settings |= EVERYTHING | {"reward": judge, "rollout.max_tokens": 8}
    with pytest.raises(Interrupted):
        train(settings, Acting({0: ctrl_c}))
    with pytest.raises(Interrupted):
        launch.resume(settings["output"], {"reward": judge}, Acting({2: ctrl_c}))
    again = launch.resume(settings["output"], {"reward": judge})
    assert_same_run(again, train(settings, output=tmp_path / "whole"))
    assert_within_bound(again, 2)


class Games:
    """This makes games of one turn, whose prompt is their seed. Those of the `slow` seed wait until `released`."""

    def __init__(self, slow=None):
        self.slow, self.released, self.seeds = slow, threading.Event(), []

    def __call__(self):
        games = self

        class Game:
            def reset(self, seed):
                self.seed = str(seed)
                games.seeds.append(self.seed)
                return self.seed, {}

            async def step(self, action):
                assert self.seed != games.slow or await asyncio.to_thread(games.released.wait, PATIENCE)
                return None, len(action) % 2, True, False, {}

        return Game()


@pytest.mark.usefixtures("fakes")
def test_steps_and_evaluations_go_on_past_a_slow_episode_and_a_resume_loses_and_repeats_none(
    settings, tmp_path
):
    def prompts(run):
        return collections.Counter(line["prompt"] for line in run.rollouts())

    del settings["data"], settings["reward"]
    on_policy = train(settings, gym=Games(), schedule={"max_staleness": 0}, output=tmp_path / "on")
    slow = next(on_policy.rollouts())["prompt"]

    games, evaluating = Games(slow), {"eval": {"every": 1, "limit": 2}, "output": tmp_path / "whole"}
    run = train(settings, Acting({1: games.released.set}), gym=games, **evaluating)
    assert prompts(run) == prompts(on_policy) and len(run.evals) == 7
    assert {line["step"] for line in run.rollouts() if line["prompt"] == slow} == {2}
    assert not any(row["reward_errors"] for row in run.metrics)
    assert_within_bound(run, 2)

    with pytest.raises(Interrupted, match="from step 2"):
        train(settings, Acting({1: ctrl_c}), gym=(games := Games(slow)))
    games.released.set()
    assert len(set(games.seeds)) <= 4 * 3, (
        "in step 1, three steps' groups may be started and not learned from"
    )
    run = launch.resume(settings["output"], {"gym": games})
    assert prompts(run) == prompts(on_policy) and games.seeds.count(slow) == 4, "its group started again"
    assert_within_bound(run, 2)


@pytest.mark.usefixtures("fakes")
def test_a_judge_works_while_the_model_learns_and_gets_each_group_alone(settings):
    stepped, sizes, calls = threading.Event(), [], itertools.count(1)

    async def waits(prompts, log_metric, trainer_state, **_):
        sizes.append((len(prompts), len(set(prompts))))
        log_metric("call", next(calls))
        assert trainer_state.global_step != 1 or await asyncio.to_thread(stepped.wait, PATIENCE)
        return [0.0, 1.0]

    run = train(settings, Acting({0: stepped.set}), reward=waits, steps=3)
    assert sizes == [(2, 1)] * 9 and not any(row["reward_errors"] for row in run.metrics)
    assert statistics.fmean(row["call"] for row in run.metrics) == pytest.approx(5)


@pytest.mark.usefixtures("fakes")
def test_a_reward_reads_the_environments_of_groups_that_make_room_for_others(settings):
    def last_digit(environments, **_):
        return [int(game.seed[-1]) for game in environments]

    del settings["data"]
    run = train(settings, gym=Games(), reward=last_digit, steps=3, **{"rollout.concurrency": 6})
    lines = list(run.rollouts())
    assert len(lines) == 18 and all(
        line["rewards"]["last_digit"] == int(line["prompt"][-1]) for line in lines
    )


def test_a_slow_plain_tool_keeps_the_main_thread_while_the_model_learns(monkeypatch):
    monkeypatch.setattr("offbeat.envs.runner.QUICK_SECONDS", -1)  # so every call counts as slow
    runner, both, threads = OverlappingRunner({}, None, repeats=False), threading.Barrier(2), []

    def meet():
        both.wait(PATIENCE)
        return threading.current_thread()

    for function in (threading.current_thread, meet):
        runner.start(call(Caller(PATIENCE), "tool", function), threads.append)
    runner.poll()
    assert runner.call_beside(meet) is not threading.main_thread()
    runner.finish()
    assert threads == [threading.main_thread()] * 2


@pytest.mark.usefixtures("fakes")
def test_a_reward_that_always_fails_stops_the_run_and_one_that_fails_on_the_first_groups_does_not(settings):
    calls = itertools.count()
    run = train(settings, reward=lambda completions, **_: [1 / (next(calls) > 9) for _ in completions])
    assert run.status == "finished" and run.metrics[0]["reward_errors"] == 6
    with pytest.raises(RunError, match="failed on every completion"):
        train(settings, reward=lambda completions, **_: 1 / 0, output=settings["output"] + "-broken")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"schedule.sync_interval": "auto"}, "add schedule.sync_interval=1"),
        ({"schedule.sync_offset": 1}, "add schedule.sync_offset=0"),
        ({"schedule.offline": True}, "add schedule.offline=false"),
        ({"algorithm": "sft"}, "neither sft nor data.rollouts samples"),
        ({"data.rollouts": "rollouts.jsonl"}, "neither sft nor data.rollouts samples"),
    ],
)
def test_it_is_refused_where_it_has_no_meaning(other, message):
    with pytest.raises(InputError, match=message):
        load_config({"schedule.max_staleness": 2}, other)
    assert load_config({"schedule.max_staleness": 0}, other).schedule == load_config(other).schedule
