"""This module writes the report's numbers as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence

from offbeat.report.curves import is_on_training_data
from offbeat.report.figures import Curves
from offbeat.report.options import Goal
from offbeat.report.pooling import Pool
from offbeat.report.scores import Table


def curves_csv(curves: Curves) -> str:
    """Returns exactly the points that the figure draws, as CSV."""
    rows = [
        (_marked(metric, pool), pool.column, pool.label, *point)
        for metric, lines in curves.items()
        for pool, line in lines.items()
        for point in zip(line.steps, line.mean, line.low, line.high, line.seeds, strict=True)
    ]
    return _csv("metric column label step mean low high seeds", rows)


def scores_csv(tables: Sequence[Table], goal: Goal | None) -> str:
    rows: list[Sequence[object]] = []
    for table in tables:
        for pool, finals in table.finals.items():
            place = (table.column, pool.label)
            for metric, score in finals.items():
                low, high = score.interval or (None, None)
                standing = table.standing(pool, metric)
                name, seeds = _marked(metric, pool), len(score.values)
                rows.append((name, *place, score.mean, low, high, score.over, seeds, standing))
            if goal:
                arrival = table.arrivals[pool]
                for unit, value in (("steps", arrival.steps), ("seconds", arrival.seconds)):
                    name = f"{unit} to {goal.metric} {goal.level:g}"
                    rows.append((name, *place, value, None, None, "", arrival.seeds, ""))
    return _csv("metric column label value low high interval_over seeds against_highest", rows)


def _marked(metric: str, pool: Pool) -> str:
    return metric + " on training data" * is_on_training_data(metric, [pool])


def _csv(header: str, rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([header.split(), *([_escape_formula(cell) for cell in row] for row in rows)])
    return buffer.getvalue()


def _escape_formula(cell: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
