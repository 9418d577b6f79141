"""This module calls a user's function where it was written to run, within a time limit.

A plain function runs on the main thread, where an alarm, `redirect_stdout` and a SQLite connection
work. If the user asks for threads, it runs on its caller's own. An async function runs on the shared event loop.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import queue
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any

from offbeat.errors import describe_error
from offbeat.usercode.clock import every
from offbeat.usercode.draws import Draws, Turn
from offbeat.usercode.loop import on_shared_loop
from offbeat.usercode.process import after_job, job_state

log = logging.getLogger("offbeat")

_SWALLOWED = "went on although it was interrupted. Look for a bare `except:` in it"


class TimedOut(BaseException):
    """A call ran out of time. This is no Exception, so that the function's `except Exception` lets it pass."""


class CallFailed(Exception):
    """The user's code raised or ran out of time. `brief` leaves out where, for the model to read."""

    def __init__(self, brief: str, full: str | None = None) -> None:
        super().__init__(full or brief)
        self.brief = brief

    @classmethod
    def late(cls, name: str, seconds: float) -> "CallFailed":
        return cls(brief := f"{name} did not answer within {seconds:g} s", f"{brief} (rollout.tool_timeout)")


def is_async(function: Callable[..., Any]) -> bool:
    if isinstance(function, functools.partial):
        return is_async(function.func)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Caller:
    """A caller makes the calls of one episode or one reward, one after another, and gives each `seconds`.

    With a `seed`, they have their own state of `random`. With `threads`, which callers share, the plain ones
    run on this caller's thread, each once it has a place in that semaphore.
    """

    def __init__(
        self, seconds: float, seed: int | None = None, threads: threading.Semaphore | None = None
    ) -> None:
        self.seconds, self.threads, self.draws = seconds, threads, None if seed is None else Draws(seed)
        self.context = contextvars.copy_context()
        self._thread: _Thread | None = None
        self._latest: Call | None = None

    def call(self, name: str, function: Callable[[], Any]) -> Any:
        """Returns what the function returns, or raises what it raises, or `TimedOut`."""
        if (call := self.submit(name, function)).runs_here:
            call.run_here()
        return call.result()

    def submit(self, name: str, function: Callable[[], Any]) -> "Call":
        """Starts a call, unless it `runs_here`. An earlier one that has not ended is given up."""
        if self._latest and (not self._latest.done() or self._latest.overruns):
            self.close()
        call = self._latest = Call(self, name, function)
        if call.is_async:
            call.start_async(function)
        elif self.threads:
            if self._thread is None:  # a thread that was left behind is still inside the old context
                self._thread, self.context = _Thread(self.threads), self.context.copy()
            self._thread.calls.put(call)
        return call

    def close(self) -> None:
        """Gives up any call that has not ended, and lets the thread end once it is free."""
        if self._latest:
            self._latest.settle(error=TimedOut())
        if self._thread:
            self._thread.end()
        self._thread = self._latest = None


class _Thread:
    """This thread makes calls in turn. It is a daemon, so that one which hangs cannot keep the process alive."""

    def __init__(self, places: threading.Semaphore) -> None:
        self.calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._work, args=(places,), daemon=True).start()

    def _work(self, places: threading.Semaphore) -> None:
        for call in iter(self.calls.get, None):
            places.acquire()
            call.add_done_callback(
                lambda _: places.release()
            )  # a call that is left behind gives up its place
            call.run(call.limit(call.leave_behind))

    def end(self) -> None:
        self.calls.put(None)


class Call(Future[Any]):
    """A call is the future result of a user's function. Its time starts when the function does."""

    def __init__(self, caller: Caller, name: str, function: Callable[[], Any]) -> None:
        super().__init__()
        self.name, self.seconds, self.turn = name, caller.seconds, Turn(caller.draws, name)
        self.is_async = is_async(function)
        self.runs_here = not (caller.threads or self.is_async)  # whoever waits for it must make it
        self.overruns = 0  # how many times its limit has passed
        self._caller, self._function, self._inside = caller, function, False

    def value(self) -> Any:
        """Returns the result of a call that has ended, or raises `CallFailed`."""
        if isinstance(error := self.exception(), TimedOut):
            raise CallFailed.late(self.name, self.seconds)
        if error is not None:
            brief = f"{self.name} raised {type(error).__name__}: {error}"
            raise CallFailed(brief, f"{self.name} raised {describe_error(error)}")
        return self.result()

    def settle(self, result: Any = None, error: BaseException | None = None) -> None:
        self.turn.__exit__()
        with contextlib.suppress(InvalidStateError):  # the first outcome stands
            if self.overruns or error is not None:  # a late result may be that of an `except` block
                self.set_exception(TimedOut() if self.overruns else error)
            else:
                self.set_result(result)

    def run_here(self) -> None:
        """Makes a call that `runs_here`. Where no signal could interrupt it, one thread stands in for this one."""
        if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGURG"):
            self.run(self._interrupting())
            if self.done() and isinstance(interrupt := self.exception(), KeyboardInterrupt):
                raise interrupt
            return
        if (key := ("stand-in", threading.get_ident())) not in job_state:
            job_state[key] = _Thread(threading.Semaphore())
            after_job(job_state[key].end)
        job_state[key].calls.put(self)
        if isinstance(self.exception(), TimedOut):
            job_state.pop(key).end()
            self._caller.context = self._caller.context.copy()

    def run(self, limit: contextlib.AbstractContextManager[None]) -> None:
        """Calls a plain function on this thread."""
        if self.done():
            return
        try:
            with self.turn, limit:
                try:
                    self._inside = True
                    result = self._caller.context.run(self._function)
                finally:
                    self._inside = False
        except BaseException as error:
            self.settle(error=error)
        else:
            if self.overruns and not self.done():
                self._warn(_SWALLOWED)
            if inspect.isawaitable(result):
                self.start_async(lambda: result)
            else:
                self.settle(result)

    def start_async(self, function: Callable[[], Awaitable[Any]]) -> None:
        def cancel() -> None:
            self.settle()
            if self.overruns > 1:
                self._warn("was cancelled but still runs. It blocks the event loop, or has a bare `except:`")

        async def work() -> None:
            try:
                with self.limit(cancel):
                    self.settle(await function())
            except BaseException as error:
                self.settle(error=error)

        async def in_turns() -> None:
            if not self.done():
                await (self.turn.at_each_step(work()) if self.turn.draws else work())

        def begin() -> None:
            task = asyncio.create_task(in_turns(), context=self._caller.context.copy())

            def end(_: object) -> None:
                if isinstance(self.exception(), TimedOut) and not task.done():
                    task.get_loop().call_soon_threadsafe(task.cancel)

            self.add_done_callback(end)

        on_shared_loop(begin, self.seconds + 1)

    @contextlib.contextmanager
    def limit(self, when_late: Callable[[], None]) -> Iterator[None]:
        def ring() -> bool:
            self.overruns += 1
            when_late()
            return self.overruns > 1 and self.done()

        stop = every(self.seconds, ring)
        try:
            yield
        finally:
            stop()

    def leave_behind(self) -> None:
        self._warn("is left running, since a thread cannot be stopped")
        self.settle()

    @contextlib.contextmanager
    def _interrupting(self) -> Iterator[None]:
        """Interrupts the call with SIGURG, which programs hardly use. Any that we did not send is passed on."""
        thread, heard, streams = threading.get_ident(), 0, (sys.stdout, sys.stderr)

        def send() -> None:
            if self.overruns > 1:
                self._warn(_SWALLOWED)
            signal.pthread_kill(thread, signal.SIGURG)

        def interrupt(number: int, frame: Any) -> None:
            nonlocal heard
            is_ours, heard = heard < self.overruns, self.overruns
            if is_ours and self._inside:
                raise TimedOut
            if not is_ours and callable(previous):
                previous(number, frame)

        previous, had_alarm = signal.signal(signal.SIGURG, interrupt), signal.getitimer(signal.ITIMER_REAL)[0]
        try:
            with self.limit(send):
                yield
        finally:
            if not had_alarm:
                signal.alarm(0)  # a function that raised may have left its own running
            if signal.getsignal(signal.SIGURG) is interrupt:
                signal.signal(signal.SIGURG, previous or signal.SIG_DFL)
            sys.stdout, sys.stderr = streams

    def _warn(self, what: str) -> None:
        if ("warned", self.name) not in job_state:
            job_state["warned", self.name] = True
            log.warning("%s passed its limit of %g s, and %s.", self.name, self.seconds, what)
