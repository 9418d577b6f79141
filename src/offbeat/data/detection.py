"""This module decides, once for a whole set, which columns make the prompt and which holds the gold."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from offbeat.chat.prompt_template import fill_template, template_fields
from offbeat.config import Data
from offbeat.config.fields import suggest
from offbeat.data.answers import cell_text, gold_answer
from offbeat.data.choices import Choices, find_choices
from offbeat.data.columns import Column, Columns
from offbeat.data.messages import as_prompt, is_empty
from offbeat.data.picture_cells import as_marks, is_picture_column
from offbeat.data.rows import Row, column_name
from offbeat.errors import InputError
from offbeat.records import Message

# The first line with a match wins. Matches within a line must agree.
_TRANSCRIPTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("problem", "question", "query", "question_stem")
_TEXTS = ("text", "sentence")
_PROMPTS = (("prompt",), _TRANSCRIPTS, _QUESTIONS, ("instruction",), ("input",), _TEXTS)
_GOLDS = ("answer", "answers", "ground_truth", "gold", "gold_answer", "expected_answer", "correct_answer")
_VERL_GOLDS = (("reward_model.ground_truth.target",), ("reward_model.ground_truth",))
_ANSWERS = (*_VERL_GOLDS, ("final_answer",), (*_GOLDS, "target"), ("golden_answers",))
_KEYS = (("answer_key",), ("correct",), ("answer_idx", "answer_index", "correct_option"), ("label",))
_LABELS = ("label",)
_CATEGORIES = ("label", "category", "class", "intent")  # beside a question, a category is only its topic
_SOLUTIONS = (("solution",), ("output", "completion", "expected", "expected_output"))
_SQL = re.compile(r"\s*(select|with)\s", re.IGNORECASE)
ID_NAMES = {"", "id", "idx", "index", "uid", "uuid"}
ANSWER_NAMES = {
    name.partition(".")[0] for names in (*_ANSWERS, *_KEYS, _CATEGORIES, *_SOLUTIONS) for name in names
}


@dataclass(frozen=True)
class PromptReader:
    read: Callable[[Row, str], str | list[Message]]  # from a row and its origin
    columns: Sequence[Column]
    is_transcript: bool = False  # its last assistant message is a reference, not the start of the reply
    is_text_to_label: bool = False
    is_question: bool = False  # it is nothing but a question, so any options are still to be shown


def answer_column(
    columns: Columns, data: Data, prompt: PromptReader, lenient: bool, has_options: bool
) -> Column:
    if named := _named(columns, data.answer_key, "data.answer_key", lenient):
        return named
    used = {path for column in prompt.columns for path in column.paths}
    for names in (
        *_ANSWERS,
        *_KEYS * has_options,
        _CATEGORIES if prompt.is_text_to_label else _LABELS,
        *_SOLUTIONS,
    ):
        column = Column(tuple(path for path in columns.find(*names).paths if path not in used))
        if columns.is_filled(column):
            columns.require_agreement(column, gold_answer, "data.answer_key")
            return column
    rest = [name for name in columns.names if (name,) not in used and column_name(name) not in ID_NAMES]
    rest = [name for name in rest if not is_picture_column(name)]
    if not prompt.is_text_to_label or len(rest) != 1:
        return Column()
    logging.getLogger("offbeat").warning(
        "%s: the gold answer is taken from %s, the only column left. Set data.answer_key to confirm it.",
        columns.source,
        rest[0],
    )
    return Column(((rest[0],),))


def _named(columns: Columns, name: str | None, key: str, lenient: bool) -> Column:
    """Finds the column that a config key names. `lenient` only warns if it is absent, as an eval set may differ."""
    if name is None:
        return Column()
    if column := columns.named(name):
        return column
    if not lenient:
        raise InputError(f"{key} is {name}, but {columns.source} has no such column. {_hint(name, columns)}")
    logging.getLogger("offbeat").warning(
        "%s has no column %s (%s), so one is detected.", columns.source, name, key
    )
    return Column()


def _hint(name: str, columns: Columns) -> str:
    hint = suggest(name, columns.names)
    return f"Its columns are {columns}. {hint if hint.startswith('Did') else 'Choose one of them.'}"


def _untemplated(columns: Columns, data: Data, lenient: bool) -> PromptReader:
    if named := _named(columns, data.prompt_key, "data.prompt_key", lenient):
        return _single(named)
    for names in _PROMPTS:
        if columns.is_filled(column := _without_sql(columns, columns.find(*names))):
            columns.require_agreement(column, lambda cell: str(cell).strip(), "data.prompt_key")
            if names == _QUESTIONS:
                return _question(columns, column)
            return _instruction(column, columns.find("input")) if "instruction" in names else _single(column)
    if empty := columns.find(*(name for names in _PROMPTS for name in names)):
        raise InputError(f"The column {empty.paths[0][0]} of {columns.source} is empty. Fill in the prompts.")
    raise InputError(
        f"Cannot tell which column of {columns.source} is the prompt. Its columns are {columns}. "
        "Name one with data.prompt_key, or combine several with data.template."
    )


def _without_sql(columns: Columns, candidates: Column) -> Column:
    """Beside a question, a column `query` that holds SQL is its gold, as in Spider."""
    cells = ((path, Column((path,))(row)) for _, row in columns.rows[:20] for path in candidates.paths)
    golds = {path for path, cell in cells if column_name(path[-1]) == "query" and _SQL.match(str(cell))}
    return Column(tuple(path for path in candidates.paths if path not in golds)) or candidates


def plain_prompt(columns: Columns) -> Callable[[Row, str], str | list[Message]]:
    """Returns how a row is read as a prompt when nothing is set: a question comes with its list of options."""
    reader, choices = _untemplated(columns, Data(), lenient=False), find_choices(columns)
    listed = reader.is_question and choices and len(choices.columns) == 1
    return _with_options(reader, choices if listed else None).read


def _is_called(column: Column, names: Iterable[str]) -> bool:
    return column_name(column.paths[0][-1]) in names


def _single(column: Column) -> PromptReader:
    return PromptReader(
        lambda row, origin: as_prompt(column(row), origin),
        [column],
        is_transcript=_is_called(column, _TRANSCRIPTS),
        is_text_to_label=_is_called(column, _TEXTS),
    )


def _question(columns: Columns, question: Column) -> PromptReader:
    question = columns.find("question.stem") or question  # as ARC was first published
    body = columns.find("body", "context", "passage")
    if not columns.is_filled(body):
        return replace(_single(question), is_question=True)

    def read(row: Row, origin: str) -> str | list[Message]:
        story, asked = as_prompt(body(row), origin), as_prompt(question(row), origin)
        if not (isinstance(story, str) and isinstance(asked, str)) or is_empty(story):
            return asked
        story = story.strip()
        return f"{story}{'.' if story[-1].isalnum() else ''} {asked.strip()}".rstrip()

    return PromptReader(read, [body, question], is_question=True)


def _instruction(instruction: Column, given: Column) -> PromptReader:
    """Reads Alpaca's columns, and ToolRL's, in which the instruction is a system message that lists the tools."""

    def read(row: Row, origin: str) -> str | list[Message]:
        task, text = as_prompt(instruction(row), origin), as_prompt(given(row), origin)
        if not (isinstance(task, str) and isinstance(text, str) and task and text):
            return task or text
        if "<tool_call>" in task:
            return [{"role": "system", "content": task}, {"role": "user", "content": text}]
        return f"{task}\n\n{text}"

    return PromptReader(read, [instruction, given])


def lacks_prompt(columns: Columns, data: Data) -> bool:
    return not (
        data.template or data.prompt_key or any(columns.is_filled(columns.find(*names)) for names in _PROMPTS)
    )


def _with_options(reader: PromptReader, choices: Choices | None) -> PromptReader:
    if choices is None:
        return reader

    def add(text: str, row: Row, origin: str) -> str:
        if is_empty(text) or choices.are_in(text, row, origin):
            return text
        return f"{text.rstrip()}\n{choices.lettered(row, origin)}"

    def read(row: Row, origin: str) -> str | list[Message]:
        return _in_last_question(reader.read(row, origin), lambda text: add(text, row, origin))

    return replace(reader, read=read)


def _in_last_question(prompt: str | list[Message], change: Callable[[str], str]) -> str | list[Message]:
    if isinstance(prompt, str):
        return change(prompt)
    last = max((at for at, turn in enumerate(prompt) if turn["role"] == "user"), default=None)
    return [
        turn | {"content": change(turn["content"])} if at == last else turn for at, turn in enumerate(prompt)
    ]


def prompt_reader(
    columns: Columns, data: Data, lenient: bool, choices: Choices | None = None
) -> PromptReader:
    """Decides how a row becomes a prompt. The `choices` follow it, or stand where a template names their column."""
    if not (template := data.template):
        return _with_options(_untemplated(columns, data, lenient), choices)
    names = template_fields(template)
    if not names:
        raise InputError(
            f"data.template names no column, so every prompt would be the same. {columns.source} has "
            f"{columns}: put one in single braces, such as {{{columns.names[0]}}}."
        )
    # {prompt} is the prompt as it would be with no template, so one template suits sets with any columns.
    inner = _untemplated(columns, data, lenient) if "prompt" in names else None
    fields = {name: columns.named(name) for name in names if name != "prompt"}
    for name, column in fields.items():
        if not column:
            raise InputError(
                f"data.template uses {{{name}}}, but {columns.source} has no such column. "
                f"{_hint(name, columns)} For the braces themselves, write {{{{{name}}}}}."
            )

    lettered = [name for name, column in fields.items() if choices and [column] == choices.columns]
    if inner and not lettered:
        inner = _with_options(inner, choices)

    def fill(row: Row, origin: str, prompt: str) -> str:
        cells = {name: prompt if name == "prompt" else as_marks(fields[name](row)) for name in names}
        cells |= {name: choices.lettered(row, origin) for name in lettered if choices}
        texts = {name: cell_text(cell) for name, cell in cells.items()}
        return (
            fill_template(template, texts) if any(cell not in (None, "") for cell in cells.values()) else ""
        )

    def read(row: Row, origin: str) -> str | list[Message]:
        prompt = inner.read(row, origin) if inner else ""
        return _in_last_question(prompt, lambda text: fill(row, origin, text))

    used = [*fields.values(), *(inner.columns if inner else ())]
    asks = any(_is_called(column, ("prompt", *_QUESTIONS, *_TRANSCRIPTS)) for column in used if column)
    labelled = not asks or bool(columns.find("category", "class", "intent"))
    return PromptReader(
        read,
        used,
        is_transcript=bool(inner and inner.is_transcript),
        is_text_to_label=labelled,
        is_question=bool(inner and inner.is_question),
    )
