"""This module holds the two jobs that test a solution: one serves it, and the other runs the tests against it."""

import ast
import contextlib
import sys
import traceback
import types
from typing import Any

from offbeat.sandbox.remote import Peer, PeerLost

PEER = 5  # the file that connects the two
_TESTS = "<tests>"


def new_module(name: str) -> dict[str, Any]:
    sys.modules[name] = types.ModuleType(name)
    return vars(sys.modules[name])


def serve_solution(sources: list[str]) -> None:
    """Runs a solution, and then hands the tests whatever they ask of it."""
    peer, names = Peer(PEER, allows=lambda *_: True), new_module("solution")
    with contextlib.suppress(PeerLost):
        try:
            for source in sources:
                exec(compile(source, "<code>", "exec"), names)
        except Exception as error:
            return peer.send_error(error)
        peer.send("value", names.__getitem__, [])
        peer.receive()
    return None


def run_tests(prelude: list[str], tests: str, wanted: list[str]) -> dict[str, Any]:
    """Runs the tests with the `wanted` names taken from the solution. `reason` is None if they pass."""
    names = new_module("tests")
    peer = Peer(PEER, _is_shared)
    for source in prelude:
        with contextlib.suppress(ImportError):  # the tests fail later if they need it
            exec(compile(source, "<prelude>", "exec"), names)
    try:
        find = peer.receive()[0]
        for name in wanted:
            try:
                names[name] = find(name)
            except KeyError:
                return {"reason": f"it does not define {name}"}
        peer.calls, peer.last_returned = 0, None
        exec(compile(tests, _TESTS, "exec"), names)
    except (Exception, PeerLost) as error:
        return {"reason": _explain(error, tests, peer), "lost": peer.is_lost}
    if peer.is_lost or not peer.calls:
        return {"reason": "the tests never called it", "lost": peer.is_lost}
    return {"reason": None}


def _is_shared(action: str, args: list[Any]) -> bool:
    """A solution may use the functions, iterators and objects that the tests give it, but not look behind them."""
    if action in ("getattr", "setattr"):
        return type(args[0]).__module__ == "tests" and type(args[1]) is str and not args[1].startswith("_")
    return True


def _explain(error: BaseException, tests: str, peer: Peer) -> str:
    what = traceback.format_exception_only(error)[-1].strip()[:200]
    lines = [
        frame.lineno or 0 for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _TESTS
    ]
    if not lines:
        return what
    statements = [node for node in ast.walk(ast.parse(tests)) if isinstance(node, ast.stmt)]
    test = [node for node in statements if node.lineno <= lines[-1] <= (node.end_lineno or 0)][-1]
    if isinstance(error, AssertionError) and peer.calls:
        what = f"it returned {repr(peer.last_returned)[:200]}"
    return f"{what}, in: {ast.unparse(test)[:200]}"
