"""The demo trains the quickstart recipe, and shows what changed."""

import dataclasses
from pathlib import Path
from typing import Any

from offbeat.config import load_config, parse_overrides
from offbeat.config.loading import RECIPES
from offbeat.console.text import printable

QUICKSTART = RECIPES / "quickstart.yaml"


def demo(words: list[str]) -> None:
    """Teach SmolLM2-135M to reverse lists of words on stale rollouts, in a few minutes on a laptop."""
    config = load_config(QUICKSTART, *parse_overrides(words))
    from offbeat.cli.progress import Display
    from offbeat.report.report import write_run_report
    from offbeat.runs.files import read_lines
    from offbeat.runs.run import step_file
    from offbeat.runs.writer import unused_folder
    from offbeat.trainer import launch

    config = dataclasses.replace(config, output=config.output or str(unused_folder(Path("runs"), "demo-")))
    run = launch.start(config, Display())
    for folder in sorted(run.path.glob("answers/*")):
        before, after = (
            [row for row in read_lines(step_file(folder, version)) if row["greedy"]]
            for version in (0, config.steps)
        )
        print(printable(_comparison(before, after)))
    print(printable(f"Report: {write_run_report(run)}"))


def _comparison(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> str:
    def accuracy(rows: list[dict[str, Any]]) -> str:
        return f"{sum(bool(row['correct']) for row in rows) / len(rows):.0%}"

    pairs = list(zip(before, after, strict=True))
    learned = [(old, new) for old, new in pairs if new["correct"] and not old["correct"]]
    lines = [
        f"Held-out accuracy on {len(pairs)} problems: {accuracy(before)} before, {accuracy(after)} after.\n"
    ]
    for old, new in (learned or pairs)[:3]:
        question = new["prompt"] if isinstance(new["prompt"], str) else new["prompt"][-1]["content"]
        lines.append(f"  {question}\n  before: {old['completion']!r}\n  after:  {new['completion']!r}\n")
    return "\n".join(lines)
