"""This module parses the command line with argparse, since typer's import of pydantic would delay config errors."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from offbeat.cli import commands, demo

_WORDS: dict[str, Any] = {"dest": "words", "nargs": "*", "default": []}
_OVERRIDES = _WORDS | {"metavar": "key=value", "help": "a dotted key and a YAML value"}
_CONFIG = _WORDS | {
    "metavar": "CONFIG.yaml | key=value",
    "help": "a config file or a recipe's name if any, then overrides",
}
_STEP: dict[str, Any] = {"metavar": "N|best", "help": "which weights of a run; by default the newest"}
_STORED_STEP: dict[str, Any] = {
    "metavar": "N|best|last",
    "help": "by default every step's rollouts, or the last evaluation",
}
_SET: dict[str, Any] = {"dest": "name", "metavar": "SET", "help": "this eval set's answers, and not rollouts"}
_JSON: dict[str, Any] = {"dest": "as_json", "action": "store_true", "help": "print one JSON object"}


def _comma_separated(word: str) -> list[str]:
    return [name.strip() for name in word.split(",") if name.strip()]


def _declare_commands(command: Callable[[str, Callable[..., None]], Callable[..., object]]) -> None:
    """Declares each command by calling `command(name, function)`, which returns its `add_argument`."""
    command("demo", demo.demo)(**_OVERRIDES)
    command("train", commands.train)(**_CONFIG)
    add = command("resume", commands.resume)
    add("run", type=Path, metavar="RUN")
    add(**_OVERRIDES)
    add = command("check", commands.check)
    add(**_CONFIG)
    add("--json", **_JSON)
    add = command("eval", commands.evaluate)
    add("model_or_run", metavar="MODEL_OR_RUN")
    add("--step", **_STEP)
    add(**_OVERRIDES)
    add("--json", **_JSON)
    add = command("show", commands.show)
    add("run", type=Path, metavar="RUN", help="or the folder that eval wrote, or the file that sample wrote")
    add("--step", **_STORED_STEP)
    add("--eval", **_SET)
    add("--wrong", action="store_true", help="only the answers that are not right")
    add("--search", default="", metavar="TEXT", help="only those that hold this text, in either case")
    add("--json", **_JSON | {"help": "print each stored line, as one JSON object"})
    add = command("grade", commands.grade)
    add("file", metavar="FILE_OR_RUN")
    add("--reward", help="such as exact or my_file.py:function; by default a run's own, or else math")
    add("--step", **_STORED_STEP)
    add("--eval", **_SET)
    add = command("sample", commands.sample)
    add(**_CONFIG)
    add("-o", "--output", type=Path, required=True, metavar="ROLLOUTS.jsonl")
    add = command("serve", commands.serve)
    add("model_or_run", metavar="MODEL_OR_RUN")
    add("--step", **_STEP)
    add(**_OVERRIDES)
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="any but loopback needs OFFBEAT_API_KEY")
    add("--port", type=int, default=8000, metavar="N", help="8000 by default; 0 takes any free one")
    add = command("sweep", commands.sweep)
    add("file", type=Path, metavar="SWEEP.yaml", help="holds base, grid, seeds and output")
    add("--jobs", type=int, default=1, metavar="N", help="runs side by side, which share the cores or GPUs")
    add(**_OVERRIDES)
    add = command("report", commands.report)
    add("paths", type=Path, nargs="+", metavar="RUN_OR_SWEEP")
    add("-o", "--output", type=Path, default=Path("report.html"), help="the HTML file")
    names = functools.partial(add, action="extend", type=_comma_separated, default=[])
    names("--rows", metavar="METRICS", help="what to draw, such as accuracy,reward,kl")
    names("--columns", metavar="KEYS", help="config keys that split panels, or none; default model,schedule")
    names("--colours", "--colors", metavar="KEYS", help="config keys that pick colours; default the rest")
    names("--log", metavar="METRICS", help="rows with a log axis")
    add("--smooth", type=int, metavar="STEPS", help="width of the moving mean; default 1/30 of the run")
    add("--target", metavar="LEVEL", help="time the way to this reward, or to accuracy=0.8")
    add = command("export", commands.export)
    add("run", type=Path, metavar="RUN")
    add("folder", type=Path, metavar="DIR")
    add("--step", **_STEP)
    add("--push", metavar="REPO", help="then upload it to the Hugging Face hub; a new repository is private")
    dtypes = ("auto", "float32", "bfloat16", "float16")
    add("--dtype", choices=dtypes, default="auto", help="by default as published; 16 bits are dithered")
    command("doctor", commands.doctor)("--json", **_JSON)


def run_command(words: Sequence[str]) -> None:
    top = argparse.ArgumentParser(
        prog="offbeat",
        description="Improve a language model by reinforcement learning on tasks whose answers can be checked.",
    )
    listed = top.add_subparsers(title="commands", metavar="COMMAND", dest="command")

    def command(name: str, function: Callable[..., None]) -> Callable[..., object]:
        summary = function.__doc__
        parser = listed.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parser.set_defaults(function=function)
        return parser.add_argument

    _declare_commands(command)
    if not words or words[0] not in listed.choices:
        top.parse_args(words)  # exits, unless there were no words
        top.print_help(sys.stderr)
        sys.exit(2)
    # The command's own parser, since only that one lets flags stand between key=value words.
    arguments = vars(listed.choices[words[0]].parse_intermixed_args(words[1:]))
    arguments.pop("function")(**arguments)
