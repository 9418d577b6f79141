"""This module calls a user's function, plain or async, and gives up on it after a time."""

import asyncio
import inspect
import signal
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any


class RewardTimeout(BaseException):
    """A reward ran out of time. This is no Exception, so that the function's `except Exception` lets it pass."""


class TimedCaller:
    """This calls functions with a time limit. Async ones share one event loop, as their clients are bound to it."""

    def __init__(self, seconds: float) -> None:
        self.seconds = min(seconds, threading.TIMEOUT_MAX)
        self._loop: asyncio.AbstractEventLoop | None = None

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
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=run_loop, args=(self._loop,), daemon=True).start()
        try:
            return _result(asyncio.run_coroutine_threadsafe(coroutine, self._loop), self.seconds)
        except RewardTimeout:
            self.close()  # the function may be blocking the loop itself
            raise


def run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # on leaving, it cancels what is left
        runner.get_loop().run_forever()


def _call_here(function: Callable[[], Any], seconds: float) -> Any:
    """Calls a function on this thread, and interrupts it with SIGUSR2, which leaves SIGALRM to the function."""
    finished = threading.Event()
    caller = threading.get_ident()

    def interrupt(*_: object) -> None:
        if running:
            raise RewardTimeout

    def watch() -> None:
        pause = seconds
        while not finished.wait(pause):
            signal.pthread_kill(caller, signal.SIGUSR2)
            pause = 0.05  # and again, in case a bare `except:` swallowed it

    running = True
    previous = signal.signal(signal.SIGUSR2, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        return function()
    finally:
        running = False
        finished.set()
        watcher.join()
        signal.signal(signal.SIGUSR2, previous or signal.SIG_DFL)


def _call_in_thread(function: Callable[[], Any], seconds: float) -> Any:
    """Calls a function on a daemon thread. One that hangs cannot be killed, but does not block the exit."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return _result(future, seconds)


def _result(future: Future[Any], seconds: float) -> Any:
    if not wait([future], seconds).done:  # not result(timeout): the function may raise TimeoutError itself
        raise RewardTimeout
    return future.result()
