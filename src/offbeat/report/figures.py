"""This module draws the figure: rows are metrics, columns and colours are settings, and bands span the seeds."""

import io
import math
import textwrap
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from offbeat.report.curves import Curve, is_eval, is_on_training_data
from offbeat.report.pooling import Pool

Curves = Mapping[str, Mapping[Pool, Curve]]  # by metric

# Okabe and Ito's palette, which colour-blind readers can tell apart, with darker tones for its yellow.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333", "#7B52AB", "#8C6D31")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)), (0, (3, 1, 1, 1, 1, 1)))
_TITLES = {
    "kl": "KL from start",
    "teacher_kl": "KL to teacher",
    "reward": "Training reward",
    "lr": "Learning rate",
    "mel/nll": "MEL NLL",
    "turns": "Turns per episode",
    "tools/calls": "Tool calls per episode",
    "tools/errors": "Tool errors per episode",
}
_PANEL_INCHES = (2.5, 1.75)
_STYLE: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0.02,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.5,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "offbeat",
    "savefig.dpi": 220,
}


def title(metric: str, pools: Sequence[Pool] = ()) -> str:
    """Returns a metric's title: `eval/math500/accuracy` gives "math500 accuracy"."""
    if is_eval(metric):
        mark = " on training data" * is_on_training_data(metric, pools)
        return metric.removeprefix("eval/").replace("/", " ") + mark
    words = metric.replace("mel/", "MEL ").replace("_", " ").replace("/", ": ")
    return _TITLES.get(metric, words[:1].upper() + words[1:])


def render(
    curves: Curves, pools: Sequence[Pool], log: Collection[str], formats: Sequence[str]
) -> dict[str, bytes]:
    """Returns the figure's bytes in each format, such as "svg", or nothing if there are no curves."""
    if not curves:
        return {}
    files = {}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # users' labels may be in any script
        figure = draw(curves, pools, log)
        for name in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=name)
            figure.set_layout_engine("none")  # the first save has laid it out
            files[name] = buffer.getvalue()
    return files


def draw(curves: Curves, pools: Sequence[Pool], log: Collection[str]) -> Figure:
    columns = list(dict.fromkeys(pool.column for pool in pools))
    panels = [(metric, column) for metric in curves for column in columns]
    # A single column would be a tall strip, so its panels wrap.
    across = len(columns) if len(columns) > 1 else math.ceil(len(panels) / math.ceil(len(panels) / 4))
    down = math.ceil(len(panels) / across)
    styles = _line_styles(pools)
    figure = _empty_figure(across, down, styles if len(pools) > 1 else {})
    first_in_row: dict[str, Axes] = {}
    last_step = max(
        (line.steps[-1] for lines in curves.values() for line in lines.values() if line.steps), default=1
    )
    for index, (metric, column) in enumerate(panels):
        axes = figure.add_subplot(down, across, index + 1, sharey=first_in_row.get(metric))
        if first_in_row.setdefault(metric, axes) is axes:
            axes.set_ylabel(_escape_label(title(metric, pools), 24))
            _set_y_axis(axes, curves[metric].values(), metric in log)
        else:
            axes.tick_params(labelleft=False)
        if index < across:
            axes.set_title(_escape_label(column, 30))
        if index >= len(panels) - across:
            axes.set_xlabel("Step")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
        axes.set_xlim(-0.02 * max(last_step, 1), 1.02 * max(last_step, 1))
        lines = {pool: line for pool, line in curves[metric].items() if pool.column == column and line.steps}
        for position, (pool, line) in enumerate(lines.items()):
            # Error bars at one step stand side by side, or the last would hide the others.
            nudge = 0.04 * last_step * ((position + 0.5) / len(lines) - 0.5)
            _plot(axes, line, styles[pool.label], is_eval(metric), len(pool.trials), nudge)
    return figure


def _empty_figure(across: int, down: int, legend: Mapping[str, dict[str, Any]]) -> Figure:
    """Returns an empty figure that is large enough for its panels and, above them, its legend."""
    width = max(4.2, 0.5 + across * _PANEL_INCHES[0])
    labels = [_escape_label(label, 60) for label in legend]
    entry_inches = 0.6 + 0.07 * max((len(line) for label in labels for line in label.splitlines()), default=0)
    legend_rows = math.ceil(len(labels) / max(1, int(width / entry_inches)))
    lines_each = max((label.count("\n") + 1 for label in labels), default=0)
    height = max(2.6, 0.5 + down * _PANEL_INCHES[1]) + 0.19 * legend_rows * lines_each
    figure = Figure((max(width, entry_inches), height), layout="constrained")
    if labels:
        handles = [Line2D([], [], linewidth=1.8, **style) for style in legend.values()]
        columns = math.ceil(len(labels) / legend_rows)
        figure.legend(handles, labels, loc="outside upper center", ncols=columns, frameon=False)
    return figure


def _line_styles(pools: Sequence[Pool]) -> dict[str, dict[str, Any]]:
    """Returns each label's colour and dashes. When the colours run out, they repeat with other dashes."""
    colours = list(dict.fromkeys(pool.colour for pool in pools))
    dashes = list(dict.fromkeys(pool.dashes for pool in pools))
    styles = {}
    for pool in pools:
        lap, colour = divmod(colours.index(pool.colour), len(_COLOURS))
        dash = (lap * len(dashes) + dashes.index(pool.dashes)) % len(_DASHES)
        styles[pool.label] = {"color": _COLOURS[colour], "linestyle": _DASHES[dash]}
    return styles


def _set_y_axis(axes: Axes, lines: Collection[Curve], log: bool) -> None:
    positive = [value for line in lines for value in (*line.low, *line.high) if value > 0]
    if not (log and positive):
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if not any(value for line in lines for value in (*line.low, *line.high)):
            axes.set_ylim(-0.05, 1.05)  # all zeros would get an axis that suggests negative shares
        return
    axes.set_yscale("log")
    # The KL before the first update is rounding error, and would stretch the axis over empty decades.
    bottom, top = max(min(positive), float(np.median(positive)) * 1e-4), max(positive)
    axes.set_ylim(bottom / 1.5, top * 1.5)
    if top / bottom > 100:
        axes.yaxis.set_minor_locator(NullLocator())


def _plot(axes: Axes, line: Curve, style: dict[str, Any], evaluation: bool, seeds: int, nudge: float) -> None:
    marked = len(line.steps) <= (30 if evaluation else 3)
    axes.plot(line.steps, line.mean, linewidth=1.3, marker="o" if marked else "", markersize=2.5, **style)
    if seeds > 1:
        axes.fill_between(line.steps, line.low, line.high, color=style["color"], alpha=0.16, linewidth=0)
    elif evaluation:
        places = [step + nudge for step in line.steps]
        axes.vlines(places, line.low, line.high, color=style["color"], alpha=0.6, linewidth=0.8)


def _escape_label(text: str, width: int) -> str:
    """Wraps a user's text and escapes it, since Matplotlib reads `$…$` as maths and skips labels starting `_`."""
    visible = "".join(character if character.isprintable() else " " for character in text)
    wrapped = "\n".join(textwrap.wrap(visible, width, break_on_hyphens=False, max_lines=3, placeholder="…"))
    return (" " if wrapped.startswith("_") else "") + wrapped.replace("$", r"\$")
