"""This module gives each episode its own `random` and `numpy.random`, by swapping their state around its calls.

Calls that overlap form a stack, and the state in place is that of the newest. A function that may draw is given a
moment to itself first, so that a group's episodes start alike even where they run side by side.
"""

import random
import threading
import time
import types
from collections.abc import Coroutine, Generator
from typing import Any

import numpy as np

from offbeat.usercode.process import job_state

ALONE_SECONDS = 0.1


class Draws:
    """This is the state of both generators for one episode."""

    def __init__(self, seed: int) -> None:
        self.state: Any = (
            random.Random(seed % 2**32).getstate(),
            np.random.RandomState(seed % 2**32).get_state(),
        )


class Turn:
    """A turn puts an episode's state in place for one call of the function `name`. With no state, it does nothing."""

    def __init__(self, draws: Draws | None, name: str) -> None:
        self.draws, self.name, self._since = draws, name, 0.0

    def __enter__(self) -> None:
        if self.draws:
            with _changed:
                while (left := _stack[-1]._time_alone()) > 0:
                    _changed.wait(left)
                _stack[-1]._save()
                _stack.append(self)
                self._since = time.monotonic()
                self._load()

    def __exit__(self, *_: object) -> None:
        """Ends the turn. Another thread may do so early, for a call that is left behind."""
        with _changed:
            if self is _stack[-1]:
                self._save()
                _stack[-2]._load()
            if self in _stack:
                _stack.remove(self)
                _changed.notify()

    def renew(self) -> None:
        """Puts the state in place again, for a function that is about to go on after a wait."""
        self.__exit__()
        self.__enter__()

    @types.coroutine
    def at_each_step(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Awaits a coroutine, and takes the turn each time that it goes on."""
        resume: Any = coroutine.send
        given = None
        while True:
            try:
                with self:
                    awaited = resume(given)
            except StopIteration as end:
                return end.value
            try:
                resume, given = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, given = coroutine.throw, error

    def _time_alone(self) -> float:
        return self._since + ALONE_SECONDS * job_state.get(("draws", self.name), True) - time.monotonic()

    def _save(self) -> None:
        assert self.draws
        before, self.draws.state = self.draws.state, (random.getstate(), np.random.get_state())
        drew = before[0] != self.draws.state[0] or before[1][2:] != self.draws.state[1][2:]
        job_state["draws", self.name] = drew or job_state.get(("draws", self.name), False)

    def _load(self) -> None:
        assert self.draws
        random.setstate(self.draws.state[0])
        kind, key, *rest = self.draws.state[1]
        np.random.set_state((kind, key.tolist(), *rest))  # it reads a list ten times as fast as an array


_changed = threading.Condition()
_stack = [Turn(Draws(0), "")]  # the first keeps the state that the process has outside all episodes
