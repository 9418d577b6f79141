"""Tell people how a run is going, as plain lines on stderr. The command's live display builds on this."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape codes in a completion or a data file are shown, not obeyed."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


logging.getLogger("offbeat").addFilter(_make_printable)


class Outlet:
    """A stream that discards what is written once its reader, such as `head`, has gone."""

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


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


def describe_eval(metrics: dict[str, Any]) -> list[str]:
    return [
        f"{key.removeprefix('eval/')} {value:.1%} (95%: {metrics[key + '_low']:.1%} to {metrics[key + '_high']:.1%})"
        for key, value in metrics.items()
        if key + "_low" in metrics and key + "_high" in metrics
    ] + [
        f"{key.removeprefix('eval/')} {value} (answers on which a reward failed count as wrong)"
        for key, value in metrics.items()
        if value and key.split("/")[2:] == ["errors"]
    ]


class Progress:
    def __init__(self) -> None:
        self.start(0, 0)

    def start(self, step: int, steps: int) -> None:
        self.first_step, self.steps = step, steps
        self.total_tokens, self.total_seconds = 0, 0.0
        self.started = time.monotonic()

    def activity(self, text: str) -> None:
        """What the run is busy with."""

    def tokens(self, count: int) -> None:
        """The sampler drew this many more."""

    def step(self, metrics: dict[str, Any]) -> None:
        self.say(f"step {metrics['step'] + 1}/{self.steps}  {self.summary(metrics)}")

    def summary(self, metrics: dict[str, Any]) -> str:
        done, elapsed = metrics["step"] + 1, time.monotonic() - self.started
        self.total_tokens += metrics["tokens"]
        self.total_seconds += metrics["seconds"]
        left = elapsed / (done - self.first_step) * (self.steps - done)
        reward = "none" if metrics["reward"] is None else f"{metrics['reward']:.3f}"
        return f"reward {reward}  {self.total_tokens / self.total_seconds:,.0f} tokens/s  {clock(left)} left"

    def evaluation(self, version: int, metrics: dict[str, Any]) -> None:
        for line in describe_eval(metrics):
            self.say(f"eval after {version} steps: {line}")

    def say(self, line: str) -> None:
        print(printable(line), file=Outlet(sys.stderr), flush=True)

    def close(self) -> None:
        """The run has ended, in whatever way."""
