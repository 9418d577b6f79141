"""Tells people how a run is going, as plain lines on stderr. The command's live display builds on this."""

import sys
import time
from typing import Any

from offbeat.console.text import Outlet, describe_eval, printable
from offbeat.trainer.listeners import Listener


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


class Progress(Listener):
    def on_start(self, step: int, steps: int) -> None:
        self.first_step, self.steps = step, steps
        self.total_tokens, self.total_seconds = 0, 0.0
        self.sampled, self.sampling_seconds = step, 0.0
        self.started, self.last_eval_seconds = time.monotonic(), 0.0

    def on_tokens(self, count: int) -> None:
        """The engine has drawn this many more."""

    def on_sampled(self, steps: int) -> None:
        self.sampled = steps

    def on_step(self, metrics: dict[str, Any]) -> None:
        self.say(f"step {metrics['step'] + 1}/{self.steps}  {self.summary(metrics)}")

    def summary(self, metrics: dict[str, Any]) -> str:
        self.total_tokens += metrics["tokens"]
        self.total_seconds += metrics["seconds"]
        self.sampling_seconds += metrics["seconds"] - metrics["seconds/learning"]
        left = self.seconds_left(done=metrics["step"] + 1)
        # Supervised steps have no reward, and distillation needs none.
        other = "teacher_kl" if "teacher_kl" in metrics else "loss"
        watched = other if metrics["reward"] is None and metrics.get(other) else "reward"
        value = "none" if metrics[watched] is None else f"{metrics[watched]:.3f}"
        return (
            f"{watched} {value}  {self.total_tokens / self.total_seconds:,.0f} tokens/s  {clock(left)} left"
        )

    def seconds_left(self, done: int) -> float:
        """Sampling has a pace of its own, since one step may wait for the batches of a whole interval."""

        def rest(seconds: float, reached: int) -> float:
            return seconds / (reached - self.first_step) * (self.steps - reached)

        others = time.monotonic() - self.started - self.sampling_seconds
        sampling = rest(self.sampling_seconds, max(self.sampled, done))
        return sampling + rest(others, done) + self.last_eval_seconds

    def on_eval(self, metrics: dict[str, Any]) -> None:
        # The evaluation before the first step is no part of a step's pace. It tells how long the last will take.
        if metrics["version"] == self.first_step:
            now = time.monotonic()
            self.started, self.last_eval_seconds = now, now - self.started
        for line in describe_eval(metrics):
            self.say(f"eval after {metrics['version']} steps: {line}")

    def say(self, line: str) -> None:
        print(printable(line), file=Outlet(sys.stderr), flush=True)
