"""This listener keeps a run's report up to date while the run goes."""

import logging
import time
from typing import Any

from offbeat.runs import Run
from offbeat.trainer.listeners import Listener

FIRST_SECONDS, EVERY_SECONDS = 10, 30
_COST_SHARE = 0.02  # of the run's time, at most


class LiveReport(Listener):
    def on_open(self, run: Run) -> None:
        self.run, self.due = run, time.monotonic() + FIRST_SECONDS

    def on_step(self, metrics: dict[str, Any]) -> None:
        if (started := time.monotonic()) < self.due:
            return
        from offbeat.report.report import write_run_report  # matplotlib is slow to import

        try:
            write_run_report(self.run)
        except Exception as error:  # a picture is not worth a run
            logging.getLogger("offbeat").warning("Could not refresh the report (%s).", error)
        self.due = time.monotonic() + max(EVERY_SECONDS, (time.monotonic() - started) / _COST_SHARE)
