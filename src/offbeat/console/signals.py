"""Turns Ctrl-C and SIGTERM into a stop at the next point where the run's state is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from offbeat.errors import Interrupted

_listening: list["Stop"] = []  # those inside `on_signals`, outermost first


class Stop:
    def __init__(self) -> None:
        self.requested = self._deferred = False

    def check(self) -> None:
        if self.requested and not self._deferred:
            raise Interrupted

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Make `check` let the work go on, where stopping would leave the state half changed."""
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False

    @contextlib.contextmanager
    def on_signals(self, at_once: bool = False) -> Iterator[None]:
        """Make a signal wait for `check`, unless it is to stop the work `at_once`.

        Blocks nest, and all of them hear a signal. If nothing has acted on it, the outermost does as it ends.
        """
        if threading.current_thread() is not threading.main_thread():  # no other may set handlers
            yield
            return

        def request(number: int, frame: Any) -> None:
            # A second Ctrl-C does not wait; the last checkpoint stands.
            now = number == signal.SIGINT if self.requested else at_once
            for stop in _listening:
                stop.requested = True
            if now:
                raise KeyboardInterrupt

        before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        _listening.append(self)
        self.requested |= _listening[0].requested
        try:
            for number in before:
                signal.signal(number, request)
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
            _listening.remove(self)
        if self.requested and not _listening:
            raise Interrupted("Stopped. The work in hand was finished and saved.")
