"""This module lets tests in one process call a solution in another.

Plain values are copied, and the tests compare those themselves. Any other object stays where it is, and the other
side gets a `Remote`, which has no `==`, no order and no arithmetic. So the solution is never handed a value to
compare with, and cannot have its say in a comparison.
"""

import builtins
import json
import operator
import os
from collections.abc import Callable
from typing import Any

from offbeat.sandbox.values import decode, encode

_ACTIONS: dict[str, Callable[..., Any]] = {
    "call": operator.call,
    "getattr": getattr,
    "setattr": setattr,
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "delitem": operator.delitem,
    **{action.__name__: action for action in (iter, next, len, bool, str)},
}


class PeerLost(BaseException):
    """The other process has ended, or has sent nonsense. A test's `except Exception` must not hide that."""


class Remote:
    """A remote stands for an object in the other process, and equals only itself."""

    __slots__ = ("_kind", "_number", "_peer")

    def __init__(self, peer: "Peer", number: int, kind: str) -> None:
        for name, value in (("_peer", peer), ("_number", number), ("_kind", kind)):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # libraries look for hooks such as `__array_ufunc__`, which would compare
            raise AttributeError(name)
        return self._peer.ask("getattr", self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._peer.ask("call", self, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self._kind} object>"


for _name in _ACTIONS.keys() - {"call", "getattr"}:
    setattr(Remote, f"__{_name}__", lambda self, *args, name=_name: self._peer.ask(name, self, *args))


class Peer:
    """A peer is one end of the connection. `allows(action, arguments)` says what the other end may ask of it."""

    def __init__(self, fd: int, allows: Callable[[str, list[Any]], bool]) -> None:
        self._reader, self._writer = os.fdopen(fd, "rb", closefd=False), os.fdopen(fd, "wb", closefd=False)
        self._allows = allows
        self._ours: dict[int, Any] = {}
        self._theirs: dict[int, Remote] = {}
        self.is_lost = False
        self.calls = 0
        self.last_returned: Any = None

    def ask(self, action: str, /, *args: Any, **kwargs: Any) -> Any:
        """Has the other end apply an action. Its changes to lists, sets and dicts are made here too."""
        self.send("ask", action, args, kwargs)
        self.calls += action == "call"
        try:
            value, changed = self.receive()
        except StopIteration:
            if action == "next":
                raise
            raise RuntimeError("StopIteration") from None  # it would end a `map` over the tests early
        for old, new in zip((*args, *kwargs.values()), changed, strict=False):
            if isinstance(old, list | set | dict) and isinstance(new, list | set | dict):
                old.clear()
                old.extend(new) if isinstance(old, list) else old.update(new)
        if action == "call":
            self.last_returned = value
        return value

    def send(self, *message: Any) -> None:
        line = json.dumps(encode(message, self._refer)).encode() + b"\n"
        try:
            self._writer.write(line)
            self._writer.flush()
        except OSError:
            self.is_lost = True
            raise PeerLost from None

    def receive(self) -> Any:
        """Waits for a reply, and meanwhile does what the other end asks."""
        while True:
            try:
                message = decode(json.loads(self._reader.readline(), object_hook=list), self._resolve)
            except Exception:
                message = None
            match message:
                case ("ask", str(action), tuple(args), dict(kwargs)):
                    self._answer(action, list(args), kwargs)
                case ("value", value, list(changed)):
                    return value, changed
                case ("error", str(base), str(name), str(text)):
                    raise _exception(base, name, text)
                case _:
                    self.is_lost = True
                    raise PeerLost

    def _answer(self, action: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        try:
            if not self._allows(action, args):
                raise AttributeError("the tests do not share that")
            given = [one if isinstance(one, list | set | dict) else None for one in (*args, *kwargs.values())]
            before = encode(given, self._refer)
            value = _ACTIONS[action](*args, **kwargs)
            self.send("value", value, given if encode(given, self._refer) != before else [])
        except Exception as error:
            self.send_error(error)

    def send_error(self, error: Exception) -> None:
        base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        self.send("error", base.__name__, type(error).__name__, str(error)[:1000])

    def _refer(self, value: Any) -> list[Any]:
        if isinstance(value, Remote):
            return ["yours", value._number]
        self._ours[id(value)] = value
        return ["mine", id(value), type(value).__name__]

    def _resolve(self, owner: str, number: int, kind: str = "") -> Any:
        if owner == "yours":
            return self._ours[number]
        return self._theirs.setdefault(number, Remote(self, number, str(kind)))


def _exception(base: str, name: str, text: str) -> Exception:
    """Makes an exception of the same name and built-in kind as one that the other end raised."""
    kind = getattr(builtins, base, None)
    try:
        if isinstance(kind, type) and issubclass(kind, Exception):
            return (kind if name == base else type(name, (kind,), {}))(text)
    except (TypeError, ValueError):  # a few kinds take other arguments
        pass
    return Exception(f"{name}: {text}")
