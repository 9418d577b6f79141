"""A user's function may follow any library's convention, and cannot damage the run."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from offbeat.config import load_config
from offbeat.config.rewards import Reward
from offbeat.errors import InputError, RunError
from offbeat.inputs.reading import open_inputs
from offbeat.records import Problem, Trajectory
from offbeat.rewards import Scorer
from offbeat.usercode import job

ATTEMPTS = [Trajectory(Problem("Q", "1", {"data_source": "set"}, "line 1"), text) for text in ("1", "bad")]


@pytest.fixture(autouse=True)
def _as_one_job():
    with job():
        yield


def run(function, attempts=ATTEMPTS, seconds=60.0):
    with Scorer([Reward(fn=function, timeout=seconds, concurrency=1)]) as scorer:
        return [score.reward for score in scorer.score(attempts)[0]]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_file_may_start_workers(tmp_path, method):
    (tmp_path / "beside.py").write_text("GOLD = '1'")
    (tmp_path / "math.py").write_text(
        "import multiprocessing, beside\n"
        "def one(text): return text == beside.GOLD and __file__.endswith('math.py')\n"
        "def f(completions):\n"
        f"    with multiprocessing.get_context('{method}').Pool(1) as pool: return pool.map(one, completions)"
    )
    assert run(f"{tmp_path}/math.py:f") == [1, 0]


def test_verls_batch_form():
    def batch(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
        assert (data_sources, extra_infos, kwargs) == (["set"] * 2, [{"data_source": "set"}] * 2, {})
        return [solution_strs[0] == ground_truths[0], {"score": 0.5}]

    assert run(batch) == [1, 0.5]


def test_openrlhfs_form():
    def reward_func(queries, prompts, labels, **kwargs):
        right = np.array([q == p + label for q, p, label in zip(queries, prompts, labels, strict=True)])
        return {"rewards": 2 * right, "scores": right, "extra_logs": {"size": np.array([1, 2])}}

    scores, metrics = Scorer([Reward(fn=reward_func)]).score(ATTEMPTS)
    assert ([score.reward for score in scores], metrics) == ([2, 0], {"scores": 0.5, "size": 1.5})
    assert run(lambda queries, prompts, labels: list(map(len, queries))) == [2, 4]


def _content(completion):
    return completion[0]["content"]


@pytest.mark.parametrize(
    "function",
    [
        lambda completions: [len(one[0]["content"]) for one in completions],
        lambda completions: [len(_content(one)) for one in completions],
        lambda prompts, completions: [len(prompts[0][-1].get("content"))],
    ],
)
def test_a_function_that_needs_messages_is_refused_before_the_model_is_looked_for(function):
    config = load_config({"model": "./absent", "data": {"train": "arithmetic"}, "reward": function})
    with pytest.raises(InputError, match="expects messages"), open_inputs(config):
        pass


def test_a_function_that_takes_both_forms_gets_no_trial_call():
    calls = []

    def either(completions):
        calls.append([one if isinstance(one, str) else one[0]["content"] for one in completions])

    Scorer([Reward(fn=either)]).check([Problem("?")], has_turns=False)
    assert not calls


def test_changed_arguments_leave_the_rows_alone():
    def problem():
        row = {"tests": [[1]], "extra_info": {"tests": [1]}, "reward_model": {"ground_truth": [1]}}
        return Problem([{"role": "user", "content": "?"}], "1", row)

    def trl(completions, prompts, tests):
        prompts[0][0].clear()
        return [tests[0][0].pop()]

    def verl(solution_str, ground_truth, extra_info):
        return ground_truth.pop() * extra_info["tests"].pop()

    attempts = [Trajectory(problem(), "1")]
    assert run(trl, attempts) == run(verl, attempts) == [1]
    assert attempts[0].problem == problem()


def test_changes_to_the_process_hold_for_the_users_code_alone(tmp_path):
    import torch

    (tmp_path / "f.py").write_text(
        "import os, signal, sys, torch\n"
        "os.chdir(os.path.dirname(__file__)); torch.set_grad_enabled(False)\n"
        "def f(completions):\n"
        "    sys.stdout = None; signal.alarm(100); torch.set_default_dtype(torch.float64)\n"
        "    return [os.path.exists('f.py'), torch.is_grad_enabled()]"
    )
    signal.alarm(0)
    before = Path.cwd(), sys.stdout, True, torch.float32, 0
    assert run(f"{tmp_path}/f.py:f") == [1, 0]
    assert (
        Path.cwd(),
        sys.stdout,
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        signal.alarm(0),
    ) == before


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, GeneratorExit])
def test_any_exception_costs_only_its_row(error):
    def plain(solution_str):
        if solution_str == "bad":
            raise error
        return 1

    async def inner(solution_str):
        return plain(solution_str)

    async def gathers(solution_str):
        return sum(await asyncio.gather(inner(solution_str)))

    for function in plain, inner, gathers:
        assert run(function, ATTEMPTS[::-1]) == [None, 1]


def test_a_huge_value_is_no_reward():
    def huge(completions, log_metric):
        log_metric("size", 1e308), log_metric("size", 1e308)
        return [1e12, 1e308]

    assert run(huge) == [1e12, None]
    with pytest.raises(RunError, match="1e\\+308"):
        Scorer([]).score([Trajectory(Problem("?"), "", env="gym", env_reward=1e308)])


@pytest.mark.parametrize("way", ["main thread", "other thread", "async", "blocking async"])
def test_a_function_that_hangs_costs_only_its_row(way):
    release = threading.Event()

    def hangs(solution_str):
        return solution_str != "bad" or release.wait()

    async def waits(solution_str):
        return await asyncio.sleep(600 * (solution_str == "bad"), 1)

    async def blocks(solution_str):
        return hangs(solution_str)

    arguments = {"async": waits, "blocking async": blocks}.get(way, hangs), ATTEMPTS[::-1], 0.3
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(run, *arguments).result() if way == "other thread" else run(*arguments)
    release.set()
    assert found == [None, 1]


def test_a_users_signal_is_no_timeout():
    heard = []

    def signals(solution_str):
        os.kill(os.getpid(), signal.SIGUSR2)
        return 1

    before = signal.signal(signal.SIGUSR2, lambda *_: heard.append(1))
    assert run(signals) == heard == [1, 1]
    signal.signal(signal.SIGUSR2, before)


def test_a_late_answer_from_an_except_block_is_no_reward():
    def hides(solution_str):
        with contextlib.suppress(BaseException):
            time.sleep(60 * (solution_str == "bad"))
        return 1

    assert run(hides, seconds=0.2) == [1, None]


def test_neither_a_reward_nor_a_game_splits_the_run_folder(settings, tmp_path, monkeypatch):
    from runs_support import train

    class Game:
        def reset(self, seed=None):
            os.chdir(tmp_path / "game")
            return "Go.", {}

        def step(self, action):
            return "", 1.0, True, False, {}

    def reward(completions):
        os.chdir(tmp_path / "reward")
        return list(map(len, map(str, completions)))

    monkeypatch.chdir(tmp_path)
    elsewhere = [tmp_path / "game", tmp_path / "reward"]
    for folder in elsewhere:
        folder.mkdir()
    done = train(settings, output="run", steps=2, gym=Game, reward=reward)
    assert (done.status, len(done.metrics), Path.cwd()) == ("finished", 2, tmp_path)
    assert not any(any(folder.iterdir()) for folder in elsewhere)
