"""This module runs the event loop that users' async functions share, since their clients are bound to one."""

import asyncio
import contextlib
import threading
from collections.abc import Callable

from offbeat.usercode.clock import every
from offbeat.usercode.process import after_job

_lock = threading.Lock()
_shared: list[asyncio.AbstractEventLoop] = []  # the last is in use, and any others were blocked
_begun = 0


def start_loop() -> asyncio.AbstractEventLoop:
    """Runs a new event loop on a thread of its own. Once it is stopped, its tasks are cancelled."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            while True:
                # asyncio lets these two out of the loop, but also gives them to whoever awaits the task.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    return loop.run_forever()

    threading.Thread(target=run, name="offbeat-loop", daemon=True).start()
    return loop


def on_shared_loop(begin: Callable[[], None], patience: float) -> None:
    """Calls `begin` once, on the loop. A loop that begins nothing for `patience` seconds is left behind."""
    once, seen = threading.Lock(), None

    def begin_once() -> None:
        global _begun
        if once.acquire(blocking=False):
            _begun += 1
            stop_asking()
            begin()

    def ask() -> None:
        nonlocal seen
        with _lock:
            if not _shared or seen == (_shared[-1], _begun):
                _shared.append(start_loop())
                after_job(_stop_loops)
            seen = _shared[-1], _begun
            _shared[-1].call_soon_threadsafe(begin_once)

    stop_asking = every(patience, ask)
    ask()


def _stop_loops() -> None:
    with _lock:
        while _shared:
            (loop := _shared.pop()).call_soon_threadsafe(loop.stop)
