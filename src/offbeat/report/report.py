"""This module writes the report: an HTML file that needs no network, and its figure and CSV files."""

import base64
import functools
import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import yaml

from offbeat.config import to_plain
from offbeat.console.signals import Stop
from offbeat.errors import InputError
from offbeat.report import failures, figures, scores, spreadsheet, transcripts
from offbeat.report.curves import (
    curve,
    is_eval_reward,
    is_stop_reason,
    logged_metrics,
    matching,
    require,
    series,
)
from offbeat.report.evaluations import eval_sets
from offbeat.report.excerpts import excerpts, readable
from offbeat.report.options import Goal, Options
from offbeat.report.pooling import Pool, Trial, find_runs, pool_runs
from offbeat.report.thumbnails import thumbnails
from offbeat.runs import Run
from offbeat.runs.files import write_file
from offbeat.runs.health import review

_ROWS_TO_COMPARE = ("accuracy", "reward", "teacher_kl", "kl", "clip_fraction")
_ROWS_OF_ONE_RUN = (
    *("accuracy", "reward", "signal_fraction", "response_length", "truncated_fraction"),
    *("teacher_kl", "entropy", "kl", "clip_fraction", "mel/kept_fraction", "mel/nll"),
)


@dataclass(frozen=True)
class Study:
    """A study holds all the numbers that a report shows."""

    pools: list[Pool]
    curves: figures.Curves
    log: list[str]
    smooth: int
    score_metrics: list[str]
    goal: Goal | None
    tables: list[scores.Table]


def write_run_report(run: Run) -> Path:
    """Writes `report.html`, and no other file, in the run's own folder."""
    output = run.path / "report.html"
    with Stop().on_signals():
        study = analyse([run], Options())
        images = figures.render(study.curves, study.pools, study.log, ["svg"])
        write_file(output, _render_html([run], study, images.get("svg")), durable=False)
    return output


def write_report(
    paths: Iterable[str | os.PathLike[str]], output: str | os.PathLike[str], options: Options | None = None
) -> list[Path]:
    """Writes a report on runs and sweeps, and returns its files: the HTML, then the PNG, PDF and CSVs."""
    page = Path(output)
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report's name must end in .html, such as {page / 'report.html'}.")
    runs = find_runs(paths)
    study = analyse(runs, options or Options())
    images = figures.render(study.curves, study.pools, study.log, ["svg", "png", "pdf"])
    files: dict[Path, str | bytes] = {page: _render_html(runs, study, images.pop("svg", None))}
    files |= {page.with_suffix(f".{name}"): image for name, image in images.items()}
    files[page.with_suffix(".csv")] = spreadsheet.curves_csv(study.curves)
    files[page.with_name(f"{page.stem}-scores.csv")] = spreadsheet.scores_csv(study.tables, study.goal)
    try:
        for file, content in files.items():
            write_file(file, content, durable=False)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Choose another place with -o.") from None
    return list(files)


def analyse(runs: Sequence[Run], options: Options) -> Study:
    trials = [Trial(run) for run in runs]
    pools = pool_runs(trials, options)
    logged = logged_metrics(trials)
    usual_rows = matching(_ROWS_OF_ONE_RUN if len(runs) == 1 else _ROWS_TO_COMPARE, logged)
    usual_rows += [*filter(is_eval_reward, logged), *_episode_rows(trials, logged)]
    rows = require(options.rows, logged, "--rows") or usual_rows
    log = require(options.log, logged, "--log")
    if undrawn := [name for name in options.log if not matching([name], rows)]:
        raise InputError(f"--log names {undrawn[0]}, which is not drawn. Add it to --rows.")
    smooth = options.smooth or 2 * (max(len(trial.metrics) for trial in trials) // 60) + 1
    curves = {metric: {pool: curve(pool, metric, smooth) for pool in pools} for metric in rows}
    goal = _named_goal(options.target, logged) if options.target else scores.default_goal(pools)
    metrics = scores.score_metrics(logged)
    return Study(pools, curves, log, smooth, metrics, goal, scores.tabulate(pools, metrics, goal))


def _episode_rows(trials: Sequence[Trial], logged: Sequence[str]) -> list[str]:
    """Returns the rows that episodes of several turns add, with each reason for which one has stopped."""
    reasons = sorted(filter(is_stop_reason, logged))
    if not reasons:  # a single-turn run may have a user's metric named "turns"
        return []
    seen = [reason for reason in reasons if any(any(series(trial, reason).values()) for trial in trials)]
    return [name for name in ("turns", "tools/errors") if name in logged] + seen


def _named_goal(goal: Goal, logged: Sequence[str]) -> Goal:
    first, *others = require([goal.metric], logged, "--target")
    if others:
        raise InputError(f"--target: several sets have {goal.metric}. Name one: {first}={goal.level:g}.")
    return Goal(first, goal.level)


@functools.cache
def _template() -> jinja2.Template:
    """Compiles the page once, since a sweep writes a report for each of its runs."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, lstrip_blocks=True)
    environment.loader = jinja2.PackageLoader("offbeat.report", "")
    environment.filters.update(readable=readable, number=_format_number, counted=scores.counted)
    environment.filters.update(turns=transcripts.turns, spans=transcripts.spans, cells=transcripts.cells)
    environment.filters.update(explanations=transcripts.explanations, split_prompt=transcripts.split_prompt)
    environment.filters.update(stop_reason=failures.stop_reason, is_scored=failures.is_scored)
    environment.filters.update(metric_title=figures.title, surprises=transcripts.surprises)
    return environment.get_template("report.html.jinja")


def _render_html(runs: Sequence[Run], study: Study, svg: bytes | None) -> str:
    trials = [trial for pool in study.pools for trial in pool.trials]
    single = trials[0] if len(runs) == 1 else None
    steps = excerpts(runs[0], [row["step"] for row in single.metrics]) if single else []
    script = Path(__file__).with_name("filters.js").read_text(encoding="utf-8")
    return _template().render(
        name=Path(os.path.commonpath([run.path.resolve() for run in runs])).name,
        study=study,
        figure=svg and base64.b64encode(svg).decode(),
        trials=trials,
        single=single,
        live=single is not None and runs[0].status == "running",
        findings={trial: review(trial.metrics, trial.evals, trial.config) for trial in trials},
        excerpts=steps,
        training=failures.breakdown({one.step: one.counted for one in steps if one.counted}),
        sets=eval_sets(runs[0]) if single else [],
        thumbnails=functools.partial(thumbnails, runs[0].path),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        config=yaml.safe_dump(to_plain(single.config), sort_keys=False, allow_unicode=True) if single else "",
        target_window=scores.TARGET_WINDOW,
    )


def _format_number(value: float | None) -> str:
    if value is None:
        return "none"
    digits = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return digits.replace("-", "−", 1) if value < 0 else digits
