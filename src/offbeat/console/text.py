"""Makes text safe to print, and prints it safely."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the escape codes in a completion or a data file, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


logging.getLogger("offbeat").addFilter(_make_printable)


class Outlet:
    """An outlet is a stream that discards what is written once its reader, such as `head`, has gone."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or Path(os.devnull).open("w")  # noqa: SIM115

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._send(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._send(self._stream.flush)

    def _send(self, action: Callable[[], object]) -> None:
        try:
            action()
        except ConnectionError:
            # Replacing the descriptor also spares libraries, child processes and Python's last flush.
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


_TROUBLES = {
    "errors": "answers on which an episode or a reward failed count as wrong",
    "unscored": "answers that no reward scored count as wrong",
    "tools/errors": "calls per episode that got an error",
}


def training_data_mark(key: str, metrics: dict[str, Any]) -> str:
    """Returns the words that follow a score if its eval set is the training data itself."""
    return " on training data" if metrics.get("/".join([*key.split("/")[:2], "on_training_data"])) else ""


def describe_eval(metrics: dict[str, Any]) -> list[str]:
    scores, troubles = [], []
    for key, value in metrics.items():
        name, measure, mark = (
            key.removeprefix("eval/"),
            key.split("/", 2)[-1],
            training_data_mark(key, metrics),
        )
        if key + "_low" in metrics and key + "_high" in metrics:
            low, high = metrics[key + "_low"], metrics[key + "_high"]
            scores.append(f"{name} {value:.1%} (95%: {low:.1%} to {high:.1%}){mark}")
        elif measure == "loss" and value is not None:
            scores.append(f"{name} {value:.3f}{mark}")
        elif measure in _TROUBLES and value:
            troubles.append(f"{name} {value:g} ({_TROUBLES[measure]})")
    return scores + troubles
