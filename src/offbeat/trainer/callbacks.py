"""Passes the trainer's events on to the user's callbacks, any of which may ask for the run to finish."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.config.fields import shown
from offbeat.errors import InputError, Interrupted, RunError, describe_error
from offbeat.trainer.listeners import Listener

_EVENTS = ("on_step", "on_eval", "on_checkpoint")


class Callbacks(Listener):
    def __init__(self, callbacks: Any = None) -> None:
        self.callbacks: Sequence[Any] = (
            callbacks if isinstance(callbacks, list | tuple) else [callbacks] * (callbacks is not None)
        )
        for one in self.callbacks:
            if isinstance(one, type) or not any(hasattr(one, event) for event in _EVENTS):
                raise InputError(
                    f"callbacks: {shown(one)} must be an object with on_step(metrics), on_eval(metrics) or "
                    "on_checkpoint(path)."
                )
        self.awaits_checkpoints = any(hasattr(one, "on_checkpoint") for one in self.callbacks)

    def on_step(self, metrics: dict[str, Any]) -> None:
        self._call("on_step", metrics)

    def on_eval(self, metrics: dict[str, Any]) -> None:
        self._call("on_eval", metrics)

    def on_checkpoint(self, path: Path) -> None:
        self._call("on_checkpoint", path)

    def _call(self, event: str, argument: Any) -> None:
        for one in self.callbacks:
            try:
                answer = getattr(one, event, lambda _: None)(copy.copy(argument))
            except BaseException as error:
                self.callbacks = ()  # so that none can fail again while the run is saved
                if isinstance(error, SystemExit | KeyboardInterrupt):
                    raise Interrupted from error
                raise RunError(
                    f"The callback {type(one).__name__}.{event} raised {describe_error(error)}"
                ) from error
            self.asks_to_finish |= isinstance(answer, bool | np.bool_) and bool(answer)
