"""The commands that compare runs."""

from pathlib import Path

from offbeat.errors import RunError


def sweep(file: Path, words: list[str]) -> None:
    """Train every setting of a grid with every seed, and report on them. Run it again to carry on."""
    from offbeat.config import parse_overrides
    from offbeat.sweeps.grid import load_sweep

    plan = load_sweep(file, parse_overrides(words))

    from offbeat.cli.progress import Display
    from offbeat.sweeps.sweep import run_sweep

    outcome = run_sweep(plan, progress=Display())
    if outcome.report:
        print(outcome.report)
    if outcome.failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in outcome.failures.items())
        raise RunError(
            f"{len(outcome.failures)} of {len(plan.jobs)} runs failed. "
            f"The same command tries them again.{causes}"
        )


def report(
    paths: list[Path],
    output: Path,
    rows: list[str],
    columns: list[str],
    colours: list[str],
    log: list[str],
    smooth: int | None,
    target: str | None,
) -> None:
    """Draw and compare runs: one HTML file that needs no network, with PNG, PDF and CSV beside it."""
    from offbeat.report.options import Goal, Options
    from offbeat.report.report import write_report

    goal = None if target is None else Goal.parse(target)
    options = Options(_split(rows), _split(columns), _split(colours), _split(log), smooth, goal)
    for file in write_report(paths, output, options):
        print(file)


def _split(words: list[str]) -> tuple[str, ...]:
    """A flag may be repeated, or hold several names with commas between."""
    return tuple(name.strip() for word in words for name in word.split(",") if name.strip())
