"""This module keeps track of the calls and other futures that episodes wait for."""

import contextlib
import queue
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from offbeat.usercode.calls import Call
from offbeat.usercode.clock import every

T = TypeVar("T")

POLL_SECONDS = 0.05  # the longest that a caller is blocked, so that it can notice Ctrl-C
# Calls that end within this time are waited for. Quick tools then give the same batches in every run, and so
# the same last bits on any device. After one slower call, nothing is waited for until the episodes have ended.
QUICK_SECONDS = 0.02


class Waiting(Generic[T]):
    def __init__(self) -> None:
        self.to_run: deque[Call] = deque()  # those that the main thread has yet to make
        self.all_quick = True
        self.busy_seconds = 0.0  # during which users' code was waited for, until someone resets it
        self._waiters: dict[object, T] = {}
        self._calls: set[object] = set()  # the waits for users' code, each of which has a time limit
        self._ended: queue.SimpleQueue[tuple[object, bool]] = queue.SimpleQueue()
        self._counted_until = 0.0

    def __len__(self) -> int:
        return len(self._waiters)

    @property
    def is_idle(self) -> bool:
        """This is true if no wait will end by itself."""
        return not self._waiters or (not self._calls and self._ended.empty())

    def add(self, future: Future[Any], seconds: float | None, waiter: T) -> None:
        self._waiters[key := object()] = waiter
        self._count_time()
        if seconds or isinstance(future, Call):
            self._calls.add(key)
        if seconds:

            def time_is_up() -> bool:
                self._ended.put((key, False))
                return True

            stop = every(seconds, time_is_up)
            future.add_done_callback(lambda _: stop())
        future.add_done_callback(lambda _: self._ended.put((key, True)))
        if isinstance(future, Call) and future.runs_here:
            self.to_run.append(future)

    def ended(self, block: bool) -> list[tuple[T, bool]]:
        """Takes out the waiters whose work is done, with True, and those whose time is up, with False."""
        found: dict[object, bool] = {}
        running = set(self._calls) if self.all_quick else set()
        with contextlib.suppress(queue.Empty):
            while True:
                patience = QUICK_SECONDS if running else POLL_SECONDS if block and not found else 0
                key, in_time = self._ended.get(timeout=patience)
                found[key] = in_time
                running.discard(key)
        self.all_quick &= not running
        self._count_time()
        self._calls -= found.keys()
        return [(self._waiters.pop(key), in_time) for key, in_time in found.items() if key in self._waiters]

    def unblock(self) -> None:
        """Makes another thread's `ended` return."""
        self._ended.put((None, False))

    def _count_time(self) -> None:
        now = time.perf_counter()
        self.busy_seconds += bool(self._calls) * (now - self._counted_until)
        self._counted_until = now
