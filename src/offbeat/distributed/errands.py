"""Work that the sampling thread hands back to the loop's thread, which does it while it waits for the workers.

Rewards go this way. Many set an alarm, as math-verify does, and off the main thread they fail or score everything 0.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from offbeat.errors import RunError

T = TypeVar("T")

POLL_SECONDS = 0.02


class Errands:
    def __init__(self) -> None:
        self._runner = threading.current_thread()
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self.closed = False

    def run(self, work: Callable[[], T]) -> T:
        if threading.current_thread() is self._runner:
            return work()
        result: Future[T] = Future()
        self._waiting.append((work, result))
        while not wait([result], POLL_SECONDS).done:
            if self.closed:
                raise RunError("The run has ended.")
        return result.result()

    def serve(self) -> None:
        while self._waiting and threading.current_thread() is self._runner:
            work, result = self._waiting.popleft()
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)
