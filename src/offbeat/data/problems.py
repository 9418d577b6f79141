"""This module turns the rows of a source into problems."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offbeat.chat.dialects import without_null_keys
from offbeat.chat.messages import as_messages, with_system
from offbeat.chat.prompt_template import template_fields
from offbeat.config import Data, Source
from offbeat.config.fields import shown
from offbeat.data.answers import accepted_answers, answer_text, gold_answer
from offbeat.data.choices import Choices, find_choices, gold_letters, gold_reading
from offbeat.data.columns import Column, Columns
from offbeat.data.detection import PromptReader, answer_column, lacks_prompt, prompt_reader
from offbeat.data.messages import as_prompt, decoded, is_empty
from offbeat.data.picture_cells import count_marks, pictures_of, unmatched
from offbeat.data.rows import Row
from offbeat.data.sources import read_rows
from offbeat.data.spreadsheets import refuse_spreadsheet_damage
from offbeat.errors import InputError
from offbeat.formats.upgrades import reading_as_released
from offbeat.records import Message, Problem


def load_problems(source: Source, data: Data, role: str, for_program: bool = False) -> list[Problem]:
    """Reads a source. Rows `for_program` go to an environment, game or agent, which may supply the prompt."""
    rows = [(origin, row) for origin, row in read_rows(source, role, find_pictures=True) if row]
    path = source["path"] if isinstance(source, dict) else source
    name = str(Path(path)) if isinstance(path, str) else f"data.{role}"
    if not rows:
        raise InputError(f"{name} holds no rows. Add some, or name another source.")
    columns = Columns(rows, name)
    lenient = role == "eval" and data.train is not None
    promptless = for_program and lacks_prompt(columns, data)
    reader = PromptReader(lambda *_: "", []) if promptless else prompt_reader(columns, data, lenient)
    choices = None if promptless else find_choices(columns)
    column = answer_column(columns, data, reader, lenient, choices is not None)
    answer: Callable[[Row], Any] | None = column or None
    if choices and (reading := _choice_reading(columns, data, reader, choices, column)):
        reader, answer = prompt_reader(columns, data, lenient, choices), _letters(choices, column, reading)
    system = Column() if data.template else columns.find("system", "system_prompt")
    tools = columns.find("tools", "function", "functions")
    problems = [_problem(row, origin, reader, answer, system, tools, for_program) for origin, row in rows]
    refuse_spreadsheet_damage(problems)
    _check_rows_without_pictures(problems, name)
    return problems


def _check_rows_without_pictures(problems: list[Problem], name: str) -> None:
    """In a set that has pictures, a row with none is text, unless its prompt has a place for one."""
    if len(bare := [problem for problem in problems if not problem.images]) in (0, len(problems)):
        return
    for problem in bare:
        if marks := count_marks(problem.prompt):
            raise unmatched(problem.origin, marks, 0)
    message = "%s: %d of %d rows have no picture, and are read as text (first: %s)."
    logging.getLogger("offbeat").warning(message, name, len(bare), len(problems), bare[0].origin)


def _choice_reading(
    columns: Columns, data: Data, reader: PromptReader, choices: Choices, answer: Column
) -> str | None:
    """Says how the golds name the options, or returns None if the options are not ours to show and letter.

    Beside a bare question they are. A prompt that the user made keeps its form, unless the gold is a letter or an
    index that would mean nothing without them.
    """
    names = template_fields(data.template or "{prompt}")
    named = [column for name in names if (column := columns.named(name)) in choices.columns]
    is_list = len(choices.columns) == 1
    if not (named == choices.columns and is_list) and (named or "prompt" not in names):
        return None
    must_show = reader.is_question and is_list and not named
    try:
        reading = gold_reading(columns, choices, answer)
    except InputError:
        if must_show:
            raise
        return None
    if must_show:
        return reading or "label"
    origin, row = columns.rows[0]
    if reading in (None, "text") or (reading != "label" and not is_list):  # columns a and b may be operands
        return None
    return None if not named and choices.are_in(str(reader.read(row, origin)), row, origin) else reading


def _letters(choices: Choices, answer: Column, reading: str) -> Callable[[Row], Any]:
    def read(row: Row) -> Any:
        options = choices.options(row, "")
        return gold_letters(answer(row), options, reading) if options else answer(row)

    return read


def _problem(
    row: Row,
    origin: str,
    reader: PromptReader,
    answer: Callable[[Row], Any] | None,
    system: Column,
    tools: Column,
    for_program: bool,
) -> Problem:
    prompt, gold = reader.read(row, origin), answer(row) if answer else None
    ends_in_reply = isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant"
    if isinstance(prompt, list) and ends_in_reply and (reader.is_transcript or not answer):
        prompt, gold = prompt[:-1], prompt[-1:] if gold is None else gold
    if is_empty(prompt) and not for_program:
        names = " and ".join(".".join(column.paths[0]) for column in reader.columns if column)
        raise InputError(f"{origin} has no prompt: nothing is in {names}. Fill it in, or remove the row.")
    if system and isinstance(text := system(row), str):
        prompt = with_system(as_messages(prompt), text)
    schemas = tool_schemas(tools(row), origin) if tools else None
    images = pictures_of(row, prompt, (column(row) for column in reader.columns), origin)
    written = gold if isinstance(gold, str) else None
    return Problem(
        prompt,
        _gold(gold, origin, bool(schemas)),
        row,
        origin,
        schemas,
        written,
        accepted=accepted_answers(gold),
        images=images,
    )


def _gold(cell: Any, origin: str, has_tools: bool) -> str | None:
    if isinstance(cell, list) and cell and isinstance(cell[-1], dict) and "role" in cell[-1]:
        reply: Message = as_messages(as_prompt(cell, origin))[-1]
        cell = reply.get("tool_calls") or reply["content"]
    if has_tools:
        return "[]" if cell == [] else answer_text(cell)  # an empty list is a gold too: no call is expected
    return gold_answer(cell)


def tool_schemas(cell: Any, origin: str) -> list[dict[str, Any]] | None:
    """Returns a cell's tool schemas, without OpenAI's {"type": "function", "function": ...} wrapper."""
    value = decoded(cell)
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not any(isinstance(item, dict) for item in items):
        return None  # such as a column `function` that holds "f(x) = 2x"
    items = items if reading_as_released.get() else without_null_keys(items)
    schemas = [item.get("function", item) if isinstance(item, dict) else item for item in items]
    for schema in schemas:
        if not (isinstance(schema, dict) and isinstance(schema.get("name"), str)):
            raise InputError(f"{origin} has a tool with no name: {shown(schema)}. Give it a `name`.")
    return schemas
