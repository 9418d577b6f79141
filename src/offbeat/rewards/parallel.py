"""This module makes calls that mostly wait side by side."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(function: Callable[[], T]) -> Future[T]:
    """Starts a call on a daemon thread, which unlike an executor's cannot hold up the exit."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def on_threads(work: Callable[[], None], count: int) -> None:
    """Runs `work` on this many threads at once, or for one on this thread."""
    if count <= 1:
        return work()
    for future in [in_background(work) for _ in range(count)]:
        future.result()
    return None
