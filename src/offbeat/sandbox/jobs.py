"""This module holds what a confined process does. It finds its job, and leaves its result, in open files."""

import ast
import contextlib
import json
import linecache
import os
import random
import site
import sys
import threading
import traceback
from typing import Any

from offbeat.sandbox.queries import run_query
from offbeat.sandbox.testing import new_module, run_tests, serve_solution

_RESULT, _JOB = 3, 4  # after the three standard streams
_FILE = "<code>"


def run() -> int:
    """Does this process's job, and returns its exit status."""
    with os.fdopen(_JOB, "rb") as file:
        job = json.load(file)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)  # type: ignore[misc]
    site.setquit()
    random.seed(0)
    sys.set_int_max_str_digits(0)  # the limit on time does that job here
    try:
        result = _JOBS[job.pop("kind")](**job)
        with os.fdopen(_RESULT, "w") as out:
            json.dump(result, out)
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException as error:
        _print_traceback(error)
        return 1
    finally:
        _wind_down()
    return 0


def _wind_down() -> None:
    """Does the part of Python's exit that programs count on: it waits for threads, and flushes the output."""
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # the program may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]


def _print_traceback(error: BaseException) -> None:
    """Prints the frames of the model's code alone, since the others would show it this machine's paths."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILE]
    lines = ["Traceback (most recent call last):\n"] * bool(frames) + traceback.format_list(frames[-5:])
    print(*lines, *traceback.format_exception_only(error), sep="", end="", file=sys.__stderr__)


def script(code: str, echo: bool = False) -> None:
    """Runs a program. With `echo` it prints the value of a last expression, as a notebook does."""
    linecache.cache[_FILE] = (len(code), None, code.splitlines(keepends=True), _FILE)
    tree, names = ast.parse(code, _FILE), new_module("__main__")
    last = tree.body.pop() if echo and tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, _FILE, "exec"), names)
    if last:
        exec(compile(ast.Interactive([last]), _FILE, "single"), names)


_JOBS: dict[str, Any] = {"script": script, "query": run_query, "solution": serve_solution, "tests": run_tests}
