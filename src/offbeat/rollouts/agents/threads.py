"""Runs the user's code beside the engine. Each episode has a thread, and async code shares one event loop."""

import asyncio
import contextlib
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import Any

from offbeat.errors import describe_error
from offbeat.rewards.user.timeout import RewardTimeout, TimedCaller, run_loop
from offbeat.rollouts.agents.draws import seeded_context
from offbeat.rollouts.runner import Episode, Wait


class CallFailed(Exception):
    """The user's code raised or ran out of time. `brief` leaves out where, for the model to read."""

    def __init__(self, brief: str, full: str | None = None) -> None:
        super().__init__(full or brief)
        self.brief = brief


@contextlib.contextmanager
def background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    loop = asyncio.new_event_loop()
    threading.Thread(target=run_loop, args=(loop,), daemon=True).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)


class EpisodeThread:
    """Makes one episode's calls in turn on one thread, which such things as an SQLite connection insist on."""

    def __init__(self, loop: asyncio.AbstractEventLoop, seed: int, seconds: float) -> None:
        self.loop, self.seconds, self._context = loop, seconds, seeded_context(seed)
        self._jobs: queue.SimpleQueue[Any] | None = None
        self._latest: Future[Any] | None = None
        self._awaited: Future[Any] | None = None

    def call(self, name: str, function: Callable[[], Any]) -> Episode[Any]:
        """Return what a plain or async function returns, or raise CallFailed."""
        future = self.submit(function)
        if not (yield Wait(future, self.seconds)):
            self.stop()  # a thread cannot be killed, so the next call gets another
            raise self.timeout(name)
        if isinstance(error := future.exception(), ValueError) and "main thread" in str(error):
            future = self._on_main_thread(function)  # it sets an alarm, as tools written for TRL may
        return self.result(name, future)

    def timeout(self, name: str) -> CallFailed:
        brief = f"{name} did not answer within {self.seconds:g} s"
        return CallFailed(brief, f"{brief} (rollout.tool_timeout)")

    def result(self, name: str, future: Future[Any]) -> Any:
        if isinstance(error := future.exception(), RewardTimeout):
            raise self.timeout(name)
        if error is not None:
            raise CallFailed(
                f"{name} raised {type(error).__name__}: {error}", f"{name} raised {describe_error(error)}"
            )
        return future.result()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            # A daemon, so that a call which hangs cannot keep the process alive.
            threading.Thread(
                target=self._context.copy().run, args=(self._work, self._jobs), daemon=True
            ).start()
        self._latest = Future()
        self._jobs.put((function, self._latest))
        return self._latest

    def submit_last(self, function: Callable[[], Any]) -> Future[Any]:
        """Make a last call. It does not queue behind one that is still running."""
        if self._latest and not self._latest.done():
            self.stop()
        future = self.submit(function)
        future.add_done_callback(lambda _: self.stop())
        return future

    def stop(self) -> None:
        """Cancel any async call, and let the thread end once it is free."""
        if self._awaited:
            self._awaited.cancel()
        if self._jobs:
            self._jobs.put(None)
        self._jobs = None

    def _work(self, jobs: queue.SimpleQueue[Any]) -> None:
        for function, future in iter(jobs.get, None):
            _settle(future, functools.partial(self._to_the_end, function))

    def _to_the_end(self, function: Callable[[], Any]) -> Any:
        if not inspect.isawaitable(result := function()):
            return result
        self._awaited = awaited = asyncio.run_coroutine_threadsafe(_without_exit(result), self.loop)
        return awaited.result()

    def _on_main_thread(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with contextlib.closing(TimedCaller(self.seconds)) as caller:
            _settle(future, lambda: self._context.run(caller.call, function))
        if isinstance(interrupt := future.exception(), KeyboardInterrupt):
            raise interrupt
        return future


def _settle(future: Future[Any], function: Callable[[], Any]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


async def _without_exit(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # it would stop the loop that all episodes share
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error
