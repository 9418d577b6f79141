"""Shows a live progress bar, or plain lines when stderr is not a terminal."""

import sys
from typing import Any

import rich.console
import rich.progress

from offbeat.trainer.progress import Progress


class Display(Progress):
    bar: rich.progress.Progress | None = None

    def on_start(self, step: int, steps: int) -> None:
        super().on_start(step, steps)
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
            self.on_activity("")
            self.bar.start()

    def on_activity(self, text: str) -> None:
        self.doing, self.drawn = text, 0
        if self.bar:
            self.bar.update(self.task, description=text)

    def on_tokens(self, count: int) -> None:
        if self.bar:
            self.drawn += count
            self.bar.update(self.task, description=f"{self.doing}: {self.drawn:,} tokens")

    def on_step(self, metrics: dict[str, Any]) -> None:
        if self.bar:
            self.bar.update(self.task, completed=metrics["step"] + 1, summary=self.summary(metrics))
        else:
            super().on_step(metrics)

    def close(self) -> None:
        if self.bar:
            self.on_activity("")
            self.bar.stop()
            self.bar = None
