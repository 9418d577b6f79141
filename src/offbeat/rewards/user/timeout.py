"""This module calls a user's function, plain or async, and gives up on it after a time."""

import asyncio
import contextlib
import inspect
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any

from offbeat.rewards.parallel import in_background
from offbeat.rewards.user.unwinding import RewardTimeout, unwind, unwind_tasks, unwind_thread

GRACE_SECONDS = 0.5  # that a function gets to clean up after its timeout, before it is stopped by force


class TimedCaller:
    """This calls functions with a time limit. Async ones share one event loop, as their clients are bound to it."""

    def __init__(self, seconds: float) -> None:
        self.seconds = min(seconds, threading.TIMEOUT_MAX)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock, self._running, self._timed_out = threading.Lock(), 0, False

    def call(self, function: Callable[[], Any]) -> Any:
        # Many reward functions set signal.alarm, as math-verify does, and that only works on the main thread.
        on_main_thread = threading.current_thread() is threading.main_thread()
        run = _call_here if on_main_thread and hasattr(signal, "pthread_kill") else _call_in_thread
        result = run(function, self.seconds)
        return self._await(result) if inspect.isawaitable(result) else result

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _await(self, awaitable: Awaitable[Any]) -> Any:
        coroutine = asyncio.wait_for(awaitable, timeout=None)  # the loop takes no other kind of awaitable
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=run_loop, args=(self._loop,), daemon=True)
                self._thread.start()
            self._running += 1
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return _result(future, self.seconds)
        except RewardTimeout:
            self._timed_out = True
            future.cancel()
            raise
        finally:
            with self._lock:
                self._running -= 1
                # The late call may be blocking the loop itself, so that is given up once no other needs it.
                if self._timed_out and not self._running and self._loop:
                    self._loop.call_soon_threadsafe(self._loop.call_later, GRACE_SECONDS, unwind_tasks)
                    self.close()
                    _unwind_later(self._thread, 2 * GRACE_SECONDS)
                    self._timed_out = False


def run_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Runs a loop until it is stopped, and then cancels what is left."""
    with contextlib.suppress(RewardTimeout), asyncio.Runner(loop_factory=lambda: loop) as runner:
        while True:
            # asyncio lets these two out of the loop, but also gives them to whoever awaits the task.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                return runner.get_loop().run_forever()


def _call_here(function: Callable[[], Any], seconds: float) -> Any:
    """Calls a function on this thread, and interrupts it with SIGUSR2, which leaves SIGALRM to the function."""
    finished = threading.Event()
    caller = threading.get_ident()
    running, is_late, tracer = True, False, sys.gettrace()

    def interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal is_late
        if running:
            if is_late:
                unwind(frame)
            is_late = True
            raise RewardTimeout

    def watch() -> None:
        pause = seconds
        while not finished.wait(pause):
            signal.pthread_kill(caller, signal.SIGUSR2)
            pause = GRACE_SECONDS  # and again, in case a bare `except:` swallowed it

    previous = signal.signal(signal.SIGUSR2, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        result = function()
        if is_late:  # it swallowed the interruption, so its values are those of its `except` block
            raise RewardTimeout
        return result
    finally:
        running = False
        if is_late:
            sys.settrace(tracer)
        finished.set()
        watcher.join()
        signal.signal(signal.SIGUSR2, previous or signal.SIG_DFL)


def _call_in_thread(function: Callable[[], Any], seconds: float) -> Any:
    """Calls a function on a daemon thread. One that hangs in C code cannot be stopped, but does not block the exit."""
    future, thread = in_background(function)
    try:
        return _result(future, seconds)
    except RewardTimeout:
        _unwind_later(thread, GRACE_SECONDS)
        raise


def _unwind_later(thread: threading.Thread, seconds: float) -> None:
    timer = threading.Timer(seconds, unwind_thread, [thread])
    timer.daemon = True
    timer.start()


def _result(future: Future[Any], seconds: float) -> Any:
    if not wait([future], seconds).done:  # not result(timeout): the function may raise TimeoutError itself
        raise RewardTimeout
    return future.result()
