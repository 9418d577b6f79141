"""Users' code runs in an episode as it would in their own script, and leaves the run and the process alone."""

import contextlib
import io
import itertools
import os
import random
import signal
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from agents_support import END, Scripted, call, play, save_caller

from offbeat.usercode import job

ANSWER = "3" + END
ONE_CALL = [call("tool") + END, ANSWER]


@pytest.fixture(autouse=True)
def _as_one_job():
    with job():
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


def results(model, function, turns=ONE_CALL, **rollout):
    def tool() -> str:
        """Work."""
        return function()

    batch, _ = play(turns, model, tools=[tool], rollout={"prompts": 2, "group_size": 8} | rollout)
    episodes = [done for group in batch.groups for done in group.trajectories]
    return [message["content"] for one in episodes for message in one.messages if message["role"] == "tool"]


def test_a_tool_captures_its_own_output_alone(model):
    counter, before = itertools.count(), sys.stdout

    def run():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(f"import time; print({(n := next(counter))}); time.sleep({0.03 * (n < 3)}); print({n})")
        return output.getvalue()

    assert sorted(results(model, run)) == sorted(f"{n}\n{n}\n" for n in range(16)) and sys.stdout is before


@pytest.mark.parametrize("from_thread", [False, True])
def test_a_tool_keeps_a_connection(model, from_thread):
    kept = [] if from_thread else [sqlite3.connect(":memory:")]

    def query():
        kept[:] = kept or [sqlite3.connect(":memory:")]
        return kept[0].execute("select 7").fetchone()[0]

    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(results, model, query).result() if from_thread else results(model, query)
    assert found == ["7"] * 16


def test_the_wait_for_other_calls_does_not_count(model, caplog):
    lock = threading.Lock()

    def locked():
        with lock:
            time.sleep(0.1)
        return "ok"

    assert results(model, locked, tool_timeout=1) == ["ok"] * 16
    assert caplog.text.count("make them async, or raise rollout.tool_threads") == 1


def test_tool_threads_is_how_many_calls_run_at_a_time(model, caplog):
    four, running, most = threading.Barrier(4, timeout=30), [], []

    def meet():
        running.append(1)
        most.append(len(running))
        four.wait()
        return running.pop()

    assert results(model, meet, tool_threads=4) == ["1"] * 16 and max(most) == 4
    assert "tool_threads" not in caplog.text


def test_sampling_goes_on_beside_a_slow_tool(model):
    counter, answered = itertools.count(), threading.Event()

    def slow():
        return time.sleep(0.05) or True if next(counter) < 2 else answered.wait(30)

    turns = [call("tool") + END, lambda request: answered.set() or ANSWER]
    assert results(model, slow, turns) == ["True"] * 16


def test_a_tool_that_uses_signals_runs_once_and_hears_them(model):
    heard, before = [], signal.getsignal(signal.SIGUSR2)

    def signals():
        signal.signal(signal.SIGUSR2, lambda number, _: heard.append(number))
        os.kill(os.getpid(), signal.SIGUSR2)
        return "ok"

    with job():
        assert results(model, signals) == ["ok"] * 16 and len(heard) == 16
    assert signal.getsignal(signal.SIGUSR2) is before


def test_a_tool_compiles_code_that_draws(model):
    import numba

    draw = numba.njit(lambda: np.random.randint(1, 2))
    assert results(model, draw) == ["1"] * 16


def test_a_late_tool_is_interrupted_and_the_others_go_on(model):
    counter = itertools.count()
    found = results(model, lambda: time.sleep(600 * (next(counter) == 1)), tool_timeout=0.5)
    assert found == ["None", "Error: tool did not answer within 0.5 s", *["None"] * 14]


@pytest.mark.parametrize("who", ["tool", "reward", "passing reward"])
def test_torchs_settings_never_reach_the_sampler(model, who, monkeypatch):
    seen, step = set(), Scripted.step

    def one_at_a_time(self):
        time.sleep(0.002)
        seen.add(torch.get_default_dtype())
        done = list(step(self).items())
        self.done |= dict(done[1:])
        return dict(done[:1])

    def change():
        torch.set_default_dtype(torch.float64)
        time.sleep(0.04)
        if who == "passing reward":
            torch.set_default_dtype(torch.float32)

    monkeypatch.setattr(Scripted, "step", one_at_a_time)
    monkeypatch.setattr("offbeat.rewards.scorer.SLOW_SECONDS", -1)
    if who == "tool":
        results(model, change)
    else:
        reward = lambda completions: change() or [1] * len(completions)  # noqa: E731
        play(
            [ANSWER],
            model,
            algorithm="dapo",
            reward=reward,
            **{"rollout.prompts": 6, "rollout.group_size": 2},
        )  # it refills
    assert seen == {torch.float32} == {torch.get_default_dtype()}


@pytest.mark.parametrize(("concurrency", "sizes"), [(2, {1, 2}), (8, {4, 8}), (16, {16})])
def test_concurrency_caps_the_open_environments_that_a_reward_reads(model, concurrency, sizes):
    opened, most, calls = set(), [], []

    class Room:
        def reset(self, **row):
            opened.add(self)
            most.append(len(opened))

        def close(self):
            opened.remove(self)

    def reward(completions, **columns):
        calls.append(len(completions))
        return [room in opened for room in columns["environments"]]

    rollout = {"prompts": 4, "group_size": 4, "concurrency": concurrency}
    batch, _ = play([ANSWER], model, environment=Room, reward=reward, rollout=rollout)
    assert (max(most), opened, batch.metrics["reward"]) == (concurrency, set(), 1)
    assert sum(calls) == 16 and set(calls) <= sizes


def test_each_agent_has_its_own_draws_between_requests(model):
    from openai import OpenAI

    clients = []

    def agent(row, base_url, api_key):
        drawn = random.random()
        clients[:] = clients or [OpenAI(base_url=base_url, api_key=api_key)]
        chat = clients[0].with_options(api_key=api_key).chat
        chat.completions.create(model="policy", messages=[{"role": "user", "content": "Hi"}])
        return drawn + random.random()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("offbeat.usercode.draws.ALONE_SECONDS", 30)
        batch, _ = play([ANSWER], model, agent=agent, rollout={"prompts": 2, "group_size": 3})
    assert [len(set(group.rewards)) for group in batch.groups] == [1, 1] and batch.metrics["reward_std"]
