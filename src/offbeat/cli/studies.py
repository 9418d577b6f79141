"""The commands that compare runs."""

from pathlib import Path
from typing import Annotated

import typer

from offbeat.errors import RunError


def sweep(
    file: Annotated[Path, typer.Argument(metavar="SWEEP.yaml", help="Holds base, grid, seeds and output.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="key=value", help="A setting for every run, or seeds, output or grid.KEY."),
    ] = None,
) -> None:
    """Train every setting of a grid with every seed, and report on them. Run it again to carry on."""
    from offbeat.config import parse_overrides
    from offbeat.studies.grid import load_sweep

    plan = load_sweep(file, parse_overrides(overrides or []))

    from offbeat.cli.progress import Display
    from offbeat.studies.sweep import run_sweep

    outcome = run_sweep(plan, progress=Display())
    if outcome.report:
        typer.echo(outcome.report)
    if outcome.failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in outcome.failures.items())
        raise RunError(
            f"{len(outcome.failures)} of {len(plan.jobs)} runs failed. "
            f"The same command tries them again.{causes}"
        )


def report(
    paths: Annotated[list[Path], typer.Argument(metavar="RUN_OR_SWEEP...", help="Their output folders.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The HTML file. PNG, PDF and CSV files go beside it.")
    ] = Path("report.html"),
    rows: Annotated[
        list[str] | None, typer.Option(metavar="METRICS", help="What to draw, such as accuracy,reward,kl.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="KEYS", help="Config keys that split panels, or none. Default: model,schedule."),
    ] = None,
    colours: Annotated[
        list[str] | None,
        typer.Option(
            "--colours", "--colors", metavar="KEYS", help="Config keys that pick colours. Default: the rest."
        ),
    ] = None,
    log: Annotated[list[str] | None, typer.Option(metavar="METRICS", help="Rows with a log axis.")] = None,
    smooth: Annotated[
        int | None,
        typer.Option(metavar="STEPS", help="Width of the moving mean; 1 is off. Default: 1/30 of the run."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="LEVEL", help="Time the way to this reward, or to a level such as accuracy=0.8."
        ),
    ] = None,
) -> None:
    """Draw and compare runs: one HTML file that needs no network, with PNG, PDF and CSV beside it."""
    from offbeat.studies.options import Goal, Options
    from offbeat.studies.report import write_report

    goal = None if target is None else Goal.parse(target)
    options = Options(_split(rows), _split(columns), _split(colours), _split(log), smooth, goal)
    for file in write_report(paths, output, options):
        typer.echo(file)


def _split(words: list[str] | None) -> tuple[str, ...]:
    """A flag may be repeated, or hold several names with commas between."""
    return tuple(name.strip() for word in words or [] for name in word.split(",") if name.strip())
