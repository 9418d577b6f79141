"""Where a user's function runs, and what happens when it is late."""

import asyncio
import contextlib
import os
import random
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch

from offbeat.usercode import Caller, TimedOut, job, users_code


@pytest.fixture(autouse=True)
def _as_one_job():
    with job():
        yield


def test_each_kind_of_function_runs_where_it_was_written_to():
    async def on_loop():
        return threading.current_thread(), asyncio.get_running_loop()

    here, threaded = Caller(60), Caller(60, threads=threading.Semaphore())
    assert here.call("f", threading.current_thread) is threading.main_thread()
    own = {threaded.call("f", threading.current_thread) for _ in range(3)}
    [(loop_thread, _)] = {
        here.call("f", on_loop),
        threaded.call("f", on_loop),
        here.call("f", lambda: on_loop()),
    }
    assert len(own | {loop_thread, threading.main_thread()}) == 3
    threaded.close()


def test_a_late_call_is_interrupted_once_and_cleans_up():
    events = []

    def hangs():
        try:
            events.append("ran")
            time.sleep(600)
        except Exception:
            events.append("caught")
        finally:
            events.append("cleaned")

    with pytest.raises(TimedOut):
        Caller(0.3).call("hangs", hangs)
    assert events == ["ran", "cleaned"] and sys.gettrace() is None


@pytest.mark.parametrize("times", [1, 3])
def test_code_that_swallows_the_interruption_is_named_and_its_result_is_dropped(caplog, times):
    def stubborn():
        for _ in range(times):
            with contextlib.suppress(BaseException):
                time.sleep(600)
        return 1

    with pytest.raises(TimedOut):
        Caller(0.2).call("stubborn", stubborn)
    assert caplog.text.count("stubborn passed its limit of 0.2 s, and went on") == 1


def test_a_late_thread_is_left_behind_untouched_and_gives_up_its_place(caplog):
    release, ended = threading.Event(), threading.Event()
    caller = Caller(0.3, threads=threading.Semaphore(1))
    with pytest.raises(TimedOut):
        caller.call("waits", lambda: release.wait() and ended.set())
    caller.seconds = 60
    caller.call("next", release.set)
    assert ended.wait(60) and "waits passed its limit of 0.3 s, and is left running" in caplog.text
    caller.close()


def test_the_wait_for_a_thread_does_not_count():
    places = threading.Semaphore(0)
    call = (caller := Caller(0.5, threads=places)).submit("f", int)
    time.sleep(0.7)
    assert not call.done()
    places.release()
    assert call.result() == 0
    caller.close()


def test_a_late_async_call_is_cancelled_and_a_blocked_loop_is_replaced():
    cancelled, release = threading.Event(), threading.Event()

    async def waits():
        try:
            await asyncio.sleep(600)
        finally:
            cancelled.set()

    async def blocks():
        release.wait()

    async def answers():
        return 1

    for late in waits, blocks:
        with pytest.raises(TimedOut):
            Caller(0.3).call("late", late)
        assert cancelled.wait(60) and Caller(0.5).call("answers", answers) == 1
    release.set()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGALRM])
def test_a_users_signal_reaches_their_handler_which_is_gone_after_the_job(number):
    heard, before = [], signal.getsignal(number)
    with job():
        Caller(60).call("sets", lambda: signal.signal(number, lambda *_: heard.append(number)))
        assert Caller(60).call("sends", lambda: os.kill(os.getpid(), number) or time.sleep(0.05) or 1) == 1
    assert heard == [number] and signal.getsignal(number) is before


def test_a_job_restores_what_a_thread_did_to_torch():
    with job():
        Caller(60, threads=threading.Semaphore()).call("f", partial(torch.set_default_dtype, torch.float64))
    assert torch.get_default_dtype() == torch.float32


def test_users_settings_hold_for_their_code_alone():
    with users_code():
        torch.set_float32_matmul_precision("medium")
    assert torch.get_float32_matmul_precision() == "highest"
    with users_code():
        assert torch.get_float32_matmul_precision() == "medium"


def draw():
    return random.random(), np.random.normal()


def test_each_seed_has_its_own_draws_wherever_its_calls_run():
    async def draws_twice():
        first = draw()
        await asyncio.sleep(0)
        return [first, draw()]

    python, numpy, outside = random.Random(7), np.random.RandomState(7), random.getstate()
    wanted = [(python.random(), numpy.normal()) for _ in range(3)]
    places = threading.Semaphore(4)
    callers = [Caller(60, 7, threads) for threads in (None, None, places, places)]
    assert [caller.call("draw", draw) for caller in callers] == wanted[:1] * 4
    side_by_side = [caller.submit("draws_twice", draws_twice) for caller in callers]
    assert [call.result() for call in side_by_side] == [wanted[1:]] * 4
    assert random.getstate() == outside
    for caller in callers:
        caller.close()


def test_threads_that_draw_as_they_start_draw_alike(monkeypatch):
    monkeypatch.setattr("offbeat.usercode.draws.ALONE_SECONDS", 60)
    places = threading.Semaphore(8)
    callers = [Caller(60, 7, places) for _ in range(8)]
    calls = [caller.submit("reset", lambda: time.sleep(0.005) or draw()) for caller in callers]
    assert len({call.result() for call in calls}) == 1
    for caller in callers:
        caller.close()
