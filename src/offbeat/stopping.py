"""Turn Ctrl-C and SIGTERM into a stop at the next point where the run's state is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from offbeat.errors import Interrupted


class Stop:
    def __init__(self) -> None:
        self.requested = False
        self._thread = threading.current_thread()

    def check(self) -> None:
        # Sampling that overlaps learning has a thread of its own. It must finish: its weights are gone.
        if self.requested and threading.current_thread() is self._thread:
            raise Interrupted

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        def request(number: int, frame: Any) -> None:
            if self.requested and number == signal.SIGINT:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait; the last checkpoint stands
            self.requested = True

        # Only the main thread may set handlers.
        numbers = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        before = {number: signal.signal(number, request) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
