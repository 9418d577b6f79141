"""`offbeat show` prints stored answers beside their problems, and then counts why they were wrong."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offbeat.config.fields import suggest
from offbeat.data import read_rows
from offbeat.errors import InputError
from offbeat.report import failures, transcripts
from offbeat.report.evaluations import CHANGES, greedy_answers
from offbeat.report.failures import Breakdown, Line, Tally
from offbeat.runs import Run
from offbeat.runs.files import to_json
from offbeat.runs.run import answer_steps, chosen_step, is_run, steps_in

_MARGIN = 18


def stored_lines(path: Path, step: str | None, name: str | None) -> Iterator[Line]:
    """Reads a run's rollouts or its answers to a set, the folder that `offbeat eval` wrote, or one such file."""
    if is_run(path):
        run = Run(path)
        if name is not None:
            return iter(run.answers(name, step))
        steps = steps_in(path / "rollouts")
        if not steps:
            advice = "".join(f" Try --eval {first}." for first in list(answer_steps(run))[:1])
            raise InputError(f"{path} has no rollouts yet.{advice}")
        return run.rollouts(None if step is None else chosen_step(run, step, steps, "rollouts"))
    if (path / "metrics.json").is_file():
        sets = {file.stem: file for file in sorted(path.glob("*.jsonl"))}
        if (name := name or (next(iter(sets)) if len(sets) == 1 else None)) not in sets:
            raise InputError(f"Name one of the sets in {path} with --eval. {suggest(name or '', sets)}")
        path, name = sets[str(name)], None
    if not path.is_file():
        raise InputError(f"{path} is not a run, the folder of an evaluation, or a file of answers.")
    if name is not None:
        raise InputError(f"--eval chooses among the sets of a folder, and {path} is a file. Leave it out.")
    rows = list(read_rows(str(path), "eval"))
    for origin, line in rows:
        if not is_stored(line):
            raise InputError(f"{origin} is not an answer as `offbeat sample` or `offbeat eval` writes one.")
    return (line for _, line in rows if step in (None, str(line.get("step"))))


def is_stored(row: Line) -> bool:
    """Tells a line that offbeat wrote from a row of a user's table, which it becomes if it is saved as CSV."""
    kinds: Any = {"prompt": str | list, "completion": str, "reward": int | float | None}
    kinds |= {"row": dict | None, "extra": dict | None, "step": int | None}
    is_ours = type(row.get("format_version")) is int or type(row.get("greedy")) is bool
    return is_ours and all(isinstance(row.get(key), kinds[key]) for key in kinds)


def show(
    path: Path, step: str | None, name: str | None, wrong: bool, search: str, as_json: bool
) -> Iterator[str]:
    """Yields the text to print. The counts at its end cover the right answers too, even with `wrong`."""
    lines, counted, changes = stored_lines(path, step, name), [], Counter[str]()
    first, earlier = None, {}
    if name is not None and is_run(path):
        steps = answer_steps(run := Run(path))[name]
        if chosen_step(run, step, steps, "answers") != steps[0]:
            first, earlier = steps[0], greedy_answers(run, name, steps[0])
    found = (line for line in lines if not search or search.casefold() in _searched(line))
    if as_json:
        yield from (to_json(line) for line in found if not (wrong and line.get("correct")))
        return
    for title, group in itertools.groupby(found, _title):
        asked = None
        for line in group:
            counted.append({key: line[key] for key in failures.COUNTED_KEYS if key in line})
            before = earlier.get(line["problem"], line) if line.get("greedy") else line
            change = CHANGES.get((bool(before.get("correct")), bool(line.get("correct"))), "").lower()
            changes[change] += 1
            if not (wrong and line.get("correct")):
                if asked != (asked := _problem(line)):  # each episode may have a prompt of its own
                    yield f"━━ {title}\n{asked}"
                yield _answer(line, change and f"{change} since step {first}")
    if not counted:
        yield "No answer matches."
    elif table := failures.breakdown({"": counted}):
        since = f" Since step {first}, {changes['became right']} became right and {changes['became wrong']} wrong."
        yield from _summary(table, since * (first is not None))


def _searched(line: Line) -> str:
    """Gives a line's whole text, less a system message, whose words would match every line."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from texts(item)
        elif value is not None:
            yield str(value)

    turns = transcripts.split_prompt(line.get("prompt"))[1], line.get("messages")
    parts = [text for one in turns for text in transcripts.texts(one)]
    others = [line.get(key) for key in ("completion", "answer", "row", "extra", "error", "stop_reason")]
    return "\n".join([*parts, *texts(others), *failures.reasons(line)]).casefold()


def _title(line: Line) -> str:
    return ", ".join(f"{key} {line[key]}" for key in ("step", "group", "problem") if key in line)


def _laid_out(pieces: list[transcripts.Piece]) -> str:
    def block(label: str, text: str) -> str:
        body = textwrap.indent(text.strip("\n"), " " * _MARGIN, lambda _: True)
        label = " ".join(label.split())
        return (
            f"  {label}\n{body}" if len(label) > _MARGIN - 3 else f"  {label:<{_MARGIN - 2}}{body[_MARGIN:]}"
        )

    return "\n".join(block(piece.label, piece.text) for piece in pieces)


def _problem(line: Line) -> str:
    asked = transcripts.turns(transcripts.split_prompt(line.get("prompt"))[1], sampled=False, label="prompt")
    gold = [] if line.get("answer") is None else transcripts.turns(line["answer"], label="gold")
    return _laid_out([*asked, *transcripts.cells(line), *gold])


def _answer(line: Line, change: str) -> str:
    reward, stop = line.get("reward"), failures.stop_reason(line)
    verdict = "right" if line.get("correct") else "wrong" if failures.is_scored(line) else "not scored"
    tags = [verdict, "" if reward is None else f"reward {reward:g}", stop * (stop != "answered"), change]
    said = transcripts.turns(
        line.get("messages") or line.get("completion"), True, "model", line.get("turn_rewards")
    )
    error = transcripts.turns(line["error"], label="error") if line.get("error") else []
    return (
        f"── {', '.join(filter(None, tags))}\n{_laid_out([*said, *transcripts.explanations(line), *error])}\n"
    )


def _summary(table: Breakdown, since: str) -> Iterator[str]:
    def score(one: Tally) -> str:
        mean = f", mean reward {one.reward:.3g}" if table.is_graded and one.reward is not None else ""
        return f"{one.right:,} of {one.count:,} right ({one.right / one.count:.0%}){mean}"

    yield f"━━ {score(table.totals[0])}.{since}"
    if table.reasons:
        yield "Why answers were wrong:"
        yield from (f"  {count:>6,}  {reason}" for reason, (count,) in table.reasons.items())
    for column, values in table.columns.items():
        yield f"By {column}:"
        yield from (f"  {value:<{max(map(len, values))}}  {score(one)}" for value, (one,) in values.items())
