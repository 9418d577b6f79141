"""This module writes Python's plain values as JSON and reads them back, running none of the writer's code.

An instance of a subclass arrives as its plain base, so it cannot bring its own `==`.
"""

import collections
import datetime
import decimal
import fractions
import sys
from collections.abc import Callable
from typing import Any

# Each type has a function that takes a value apart, and one that builds it from the parts. Subclasses come first.
_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    list: (list, list),
    tuple: (list, tuple),
    set: (list, set),
    frozenset: (list, frozenset),
    collections.deque: (list, collections.deque),
    collections.Counter: (lambda x: x.items(), lambda items: collections.Counter(dict(items))),
    collections.OrderedDict: (lambda x: x.items(), collections.OrderedDict),
    dict: (lambda x: x.items(), dict),
    type({}.keys()): (list, lambda keys: dict.fromkeys(keys).keys()),
    type({}.items()): (list, lambda items: dict(items).items()),
    bytes: (lambda x: [x.hex()], lambda parts: bytes.fromhex(*parts)),
    bytearray: (lambda x: [x.hex()], lambda parts: bytearray.fromhex(*parts)),
    complex: (lambda x: [x.real, x.imag], lambda parts: complex(*parts)),
    range: (lambda x: [x.start, x.stop, x.step], lambda parts: range(*parts)),
    slice: (lambda x: [x.start, x.stop, x.step], lambda parts: slice(*parts)),
    decimal.Decimal: (lambda x: [str(x)], lambda parts: decimal.Decimal(*parts)),
    fractions.Fraction: (lambda x: x.as_integer_ratio(), lambda parts: fractions.Fraction(*parts)),
    datetime.datetime: (lambda x: [x.isoformat()], lambda parts: datetime.datetime.fromisoformat(*parts)),
    datetime.date: (lambda x: [x.isoformat()], lambda parts: datetime.date.fromisoformat(*parts)),
    datetime.time: (lambda x: [x.isoformat()], lambda parts: datetime.time.fromisoformat(*parts)),
    datetime.timedelta: (
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}
_BUILDERS = {kind.__name__: build for kind, (_, build) in _TYPES.items()}
_CLASSES = {kind.__name__: kind for kind in (*_TYPES, bool, int, float, str)}  # as in `is_all(items, int)`


def encode(value: Any, other: Callable[[Any], list[Any]]) -> Any:
    """Writes `(1, {2})` as `["tuple", 1, ["set", 2]]`. What is not plain is written by `other`."""
    if value is None or isinstance(value, int | float | str):
        return value
    for kind, (parts, _) in _TYPES.items():
        if isinstance(value, kind):
            return [kind.__name__, *(encode(part, other) for part in parts(value))]
    if isinstance(value, type) and _CLASSES.get(value.__name__) is value:
        return ["class", value.__name__]
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic | numpy.ndarray):
        plain = encode(value.tolist(), other)
        return plain if isinstance(value, numpy.generic) else ["array", plain]
    return other(value)


def decode(data: Any, other: Callable[..., Any]) -> Any:
    if not isinstance(data, list):
        return data
    tag, *parts = data
    if tag == "class":
        return _CLASSES[parts[0]]
    if tag == "array":
        import numpy

        return numpy.array(decode(parts[0], other))
    return _BUILDERS[tag]([decode(part, other) for part in parts]) if tag in _BUILDERS else other(*data)
