"""Keeps track of the work that episodes have handed to other threads, and of its deadlines."""

import contextlib
import heapq
import itertools
import queue
import time
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.05  # the longest that a caller is blocked, so that it can notice Ctrl-C
# Calls that end within this time are waited for. Quick tools then give the same batches in every run, and so
# the same last bits on any device. After one slower call, nothing is waited for until the episodes have ended.
_QUICK_SECONDS = 0.02


class Waiting(Generic[T]):
    def __init__(self) -> None:
        self._waiters: dict[int, T] = {}
        self._calls: set[int] = set()  # those with a deadline
        self._deadlines: list[tuple[float, int]] = []  # a heap
        self._done: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._keys, self._busy, self._counted_until = itertools.count(), 0.0, 0.0
        self.all_quick = True

    def __len__(self) -> int:
        return len(self._waiters)

    def add(self, future: Future[Any], seconds: float | None, waiter: T) -> None:
        self._waiters[key := next(self._keys)] = waiter
        if seconds is not None:
            self._count_time()
            self._calls.add(key)
            heapq.heappush(self._deadlines, (time.monotonic() + seconds, key))
        future.add_done_callback(lambda _: self._done.put(key))

    def ended(self, block: bool) -> list[tuple[T, bool]]:
        """Take out the waiters whose work is done, with True, and those whose time is up, with False."""
        found: dict[int, bool] = {}
        running = set(self._calls) if self.all_quick else set()
        with contextlib.suppress(queue.Empty):
            while True:
                patience = _QUICK_SECONDS if running else _POLL_SECONDS if block and not found else 0
                found[key := self._done.get(timeout=patience)] = True
                running.discard(key)
        self.all_quick &= not running
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            found.setdefault(heapq.heappop(self._deadlines)[1], False)
        self._count_time()
        self._calls -= found.keys()
        if not self._calls:
            self._deadlines.clear()
        return [(self._waiters.pop(key), in_time) for key, in_time in found.items() if key in self._waiters]

    def _count_time(self) -> None:
        now = time.perf_counter()
        self._busy, self._counted_until = self._busy + bool(self._calls) * (now - self._counted_until), now

    def take_busy_seconds(self) -> float:
        """Give the time since it was last asked for during which at least one call was running."""
        busy, self._busy = self._busy, 0.0
        return busy
