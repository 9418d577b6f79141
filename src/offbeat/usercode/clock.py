"""This module keeps every time limit on users' code, on one thread that lives only while there is one."""

import threading
import time
from collections.abc import Callable

TICK_SECONDS = 0.01

_lock = threading.RLock()
# Each alarm has the time when it is due, its period and its action.
_alarms: dict[object, tuple[float, float, Callable[[], object]]] = {}
_thread: threading.Thread | None = None


def every(seconds: float, ring: Callable[[], object]) -> Callable[[], None]:
    """Calls `ring` on the clock's thread after each `seconds`, until it returns True. Returns what stops that."""
    global _thread
    with _lock:
        _alarms[key := object()] = time.monotonic() + seconds, seconds, ring
        if not (_thread and _thread.is_alive()):
            (_thread := threading.Thread(target=_watch, name="offbeat-clock", daemon=True)).start()

    def stop() -> None:
        with _lock:
            _alarms.pop(key, None)

    return stop


def _watch() -> None:
    global _thread
    while True:
        time.sleep(TICK_SECONDS)
        with _lock:
            for key, (due, seconds, ring) in list(_alarms.items()):
                if key in _alarms and due <= (now := time.monotonic()):
                    _alarms[key] = now + seconds, seconds, ring
                    if ring() is True:
                        _alarms.pop(key, None)
            if not _alarms:
                _thread = None
                return
