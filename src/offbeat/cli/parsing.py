"""Each command's arguments. argparse keeps a config error instant: typer loads pydantic to read its first word."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from offbeat.cli import commands, comparing, demo

Argument = tuple[tuple[str, ...], dict[str, Any]]


def _argument(*names: str, **options: Any) -> Argument:
    return names, options


def _names(*flags: str, metavar: str, help: str) -> Argument:
    return _argument(*flags, action="append", default=[], metavar=metavar, help=help)


_OVERRIDES = _argument(
    "words", nargs="*", default=[], metavar="key=value", help="a dotted key and a YAML value"
)
_CONFIG = _argument(
    "words",
    nargs="*",
    default=[],
    metavar="CONFIG.yaml | key=value",
    help="a config file or a recipe's name if any, then overrides",
)
_RUN = _argument("run", type=Path, metavar="RUN")
_JSON = _argument("--json", dest="as_json", action="store_true", help="print one JSON object")

_COMMANDS: dict[str, tuple[Callable[..., None], list[Argument]]] = {
    "demo": (demo.demo, [_OVERRIDES]),
    "train": (commands.train, [_CONFIG]),
    "resume": (commands.resume, [_RUN, _OVERRIDES]),
    "check": (commands.check, [_CONFIG, _JSON]),
    "eval": (commands.evaluate, [_argument("model_or_run", metavar="MODEL_OR_RUN"), _OVERRIDES, _JSON]),
    "grade": (
        commands.grade,
        [
            _argument("file", metavar="FILE"),
            _argument(
                "--reward", default="math", help="math (the default), exact, tool_call or my_file.py:function"
            ),
        ],
    ),
    "sample": (
        commands.sample,
        [_CONFIG, _argument("-o", "--output", type=Path, required=True, metavar="ROLLOUTS.jsonl")],
    ),
    "sweep": (
        comparing.sweep,
        [
            _argument("file", type=Path, metavar="SWEEP.yaml", help="holds base, grid, seeds and output"),
            _OVERRIDES,
        ],
    ),
    "report": (
        comparing.report,
        [
            _argument("paths", type=Path, nargs="+", metavar="RUN_OR_SWEEP"),
            _argument("-o", "--output", type=Path, default=Path("report.html"), help="the HTML file"),
            _names("--rows", metavar="METRICS", help="what to draw, such as accuracy,reward,kl"),
            _names(
                "--columns",
                metavar="KEYS",
                help="config keys that split panels, or none; default model,schedule",
            ),
            _names(
                "--colours",
                "--colors",
                metavar="KEYS",
                help="config keys that pick colours; default the rest",
            ),
            _names("--log", metavar="METRICS", help="rows with a log axis"),
            _argument(
                "--smooth",
                type=int,
                metavar="STEPS",
                help="width of the moving mean; default 1/30 of the run",
            ),
            _argument("--target", metavar="LEVEL", help="time the way to this reward, or to accuracy=0.8"),
        ],
    ),
    "export": (commands.export, [_RUN, _argument("folder", type=Path, metavar="DIR")]),
}


def run_command(words: Sequence[str]) -> None:
    top = argparse.ArgumentParser(
        prog="offbeat",
        description="Improve a language model by reinforcement learning on tasks whose answers can be checked.",
    )
    listed = top.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    parsers = {}
    for name, (function, arguments) in _COMMANDS.items():
        summary = function.__doc__
        parsers[name] = listed.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for names, options in arguments:
            parsers[name].add_argument(*names, **options)
    if not words or words[0] not in parsers:
        top.parse_args(words)  # exits, unless there were no words
        top.print_help(sys.stderr)
        sys.exit(2)
    # The command's own parser, since only that one lets flags stand between key=value words.
    _COMMANDS[words[0]][0](**vars(parsers[words[0]].parse_intermixed_args(words[1:])))
