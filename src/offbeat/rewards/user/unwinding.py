"""This module stops Python code that swallows every exception, such as a retry loop around a bare `except`.

It raises at each line that the code would run next, the lines of its `except` and `finally` blocks included.
"""

import asyncio
import ctypes
import sys
import threading
from types import FrameType
from typing import Any

_CALLERS = ("offbeat.rewards.", "asyncio.events", "asyncio.base_events")


class RewardTimeout(BaseException):
    """A reward ran out of time. This is no Exception, so that the function's `except Exception` lets it pass."""


def unwind(frame: FrameType | None) -> None:
    """Unwinds this thread's frames, from `frame` out to offbeat's own or to the event loop's."""
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_CALLERS):
        _arm(frame)
        frame = frame.f_back


def unwind_tasks() -> None:
    """Unwinds the tasks of the running event loop."""
    for task in asyncio.all_tasks():
        awaited: Any = task.get_coro()
        while getattr(awaited, "cr_frame", None):
            _arm(awaited.cr_frame)
            awaited = awaited.cr_await
        task.cancel()


def unwind_thread(thread: threading.Thread) -> None:
    """Unwinds another thread as soon as it next runs Python code."""
    if thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Unwinding)
        )


class _Unwinding(RewardTimeout):
    def __init__(self) -> None:
        unwind(sys._getframe().f_back)  # Python makes the instance in the thread that it interrupts


def _arm(frame: FrameType) -> None:
    frame.f_trace = _Tripwire()
    sys.settrace(lambda *_: None)  # frames are traced only while their thread is


class _Tripwire:
    """This trace function raises. Python then drops it and stops tracing, so it puts another in its place."""

    tripped_in: FrameType | None = None

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "line":
            self.tripped_in = frame
            del self  # or the traceback would keep it alive
            raise RewardTimeout

    def __del__(self) -> None:
        if self.tripped_in is not None:
            _arm(self.tripped_in)
