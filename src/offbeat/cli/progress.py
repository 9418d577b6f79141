"""The live progress bar. When stderr is not a terminal, it is plain lines."""

import sys
from typing import Any

import rich.console
import rich.progress

from offbeat.console.progress import Progress


class Display(Progress):
    bar: rich.progress.Progress | None = None

    def start(self, step: int, steps: int) -> None:
        super().start(step, steps)
        if steps and sys.stderr.isatty():
            self.bar = rich.progress.Progress(
                rich.progress.SpinnerColumn(),
                rich.progress.MofNCompleteColumn(),
                rich.progress.BarColumn(bar_width=14),
                rich.progress.TextColumn("{task.fields[summary]}  [dim]{task.description}"),
                console=rich.console.Console(stderr=True),
                redirect_stdout=False,
                refresh_per_second=4,
            )
            self.task = self.bar.add_task("", total=steps, completed=step, summary="")
            self.activity("")
            self.bar.start()

    def activity(self, text: str) -> None:
        self.doing, self.drawn = text, 0
        if self.bar:
            self.bar.update(self.task, description=text)

    def tokens(self, count: int) -> None:
        if self.bar:
            self.drawn += count
            self.bar.update(self.task, description=f"{self.doing}: {self.drawn:,} tokens")

    def step(self, metrics: dict[str, Any]) -> None:
        if self.bar:
            self.bar.update(self.task, completed=metrics["step"] + 1, summary=self.summary(metrics))
        else:
            super().step(metrics)

    def close(self) -> None:
        if self.bar:
            self.activity("")
            self.bar.stop()
            self.bar = None
