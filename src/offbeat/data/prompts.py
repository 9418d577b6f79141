"""This module renders a problem as the model sees it, with its chat template, tools and one start token."""

import dataclasses
import logging
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from offbeat.chat.messages import as_messages
from offbeat.chat.template import ChatTemplate
from offbeat.config import Data
from offbeat.errors import InputError
from offbeat.records import Problem, Prompt

_BATCH = 1024  # the tokenizer's by-products, such as offsets, are several times the size of the ids
EAGER_PROBLEMS = 2048  # past these, a prompt that is sure to fit is tokenised only when it is used
_PROBE = "offbeat_probe"


def render_prompt(problem: Problem, tokenizer: Any, data: Data) -> str:
    return ChatTemplate(tokenizer, data).render(problem)


def encode_prompt(problem: Problem, tokenizer: Any, data: Data) -> list[int]:
    return ChatTemplate(tokenizer, data).encode([problem])[0]


class Prompts(Sequence[Prompt]):
    """These are a set's prompts. Those that come without ids are tokenised each time that they are asked for."""

    def __init__(self, template: ChatTemplate, problems: list[Problem], ids: list[list[int] | None]) -> None:
        self.template, self.problems, self.ids = template, problems, ids

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return Prompts(self.template, self.problems[at], self.ids[at])
        return Prompt(self.problems[at], self.ids[at] or self.template.encode([self.problems[at]])[0])


def encode_prompts(
    problems: Sequence[Problem],
    tokenizer: Any,
    data: Data,
    max_prompt_tokens: int | None,
    what: str,
    why: str = "",
) -> Prompts:
    """Tokenises problems, and drops and reports those over the limit, since a cut prompt is another problem."""
    template = ChatTemplate(tokenizer, data)
    kept, too_long = Prompts(template, [], []), []
    for problem, ids in encode_if_needed(template, problems, max_prompt_tokens):
        if ids is None or max_prompt_tokens is None or len(ids) <= max_prompt_tokens:
            kept.ids.append(ids if len(kept) < EAGER_PROBLEMS else None)
            kept.problems.append(problem)
        else:
            too_long.append((problem.origin, len(ids)))
    if warning := control_token_warning(template, problems):
        logging.getLogger("offbeat").warning("%s: %s", what, warning)
    if too_long:
        origin, length = too_long[0]
        cause = (
            f"longer than the {max_prompt_tokens:,} tokens that the model has room for (first: {origin}, "
            f"with {length:,}). Shorten them, lower rollout.max_tokens, or use a model with a longer context.{why}"
        )
        if not kept:
            raise InputError(f"{what}: every prompt is {cause}")
        counts = f"{len(too_long):,} of {len(problems):,}"
        logging.getLogger("offbeat").warning("%s: %s prompts are left out, being %s", what, counts, cause)
    return kept


def token_counts(template: ChatTemplate, problems: Sequence[Problem]) -> list[int]:
    batches = (problems[start : start + _BATCH] for start in range(0, len(problems), _BATCH))
    return [len(ids) for batch in batches for ids in template.encode(batch)]


def control_token_warning(template: ChatTemplate, problems: Sequence[Problem]) -> str | None:
    first = next(filter(template.control_token_in, problems), None)
    if first is None:
        return None
    return (
        f"{first.origin} holds the control token {template.control_token_in(first)}, which the model gets as "
        "plain text. If you rendered the prompts yourself, set data.rendered=true."
    )


def encode_if_needed(
    template: ChatTemplate, problems: Sequence[Problem], limit: int | None
) -> Iterator[tuple[Problem, list[int] | None]]:
    """Yields each problem with its ids, or with None where it is past the eager ones and is sure to fit."""
    frames: dict[Any, tuple[int, int]] = {}
    for start in range(0, len(problems), _BATCH):
        batch = problems[start : start + _BATCH]
        needed = [
            start + at < EAGER_PROBLEMS
            or (most := _most_tokens(template, one, frames)) is None
            or most > (limit or most)
            for at, one in enumerate(batch)
        ]
        asked = [problem for problem, is_needed in zip(batch, needed, strict=True) if is_needed]
        ids = iter(template.encode(asked) if asked else ())
        yield from zip(batch, (next(ids) if is_needed else None for is_needed in needed), strict=True)


def _most_tokens(template: ChatTemplate, problem: Problem, frames: dict[Any, tuple[int, int]]) -> int | None:
    """Bounds a prompt's tokens by those of the template and one for each byte, or returns None if it cannot.

    For each sequence of roles, `frames` keeps the template's tokens and the most times that it writes a message.
    """
    messages = as_messages(problem.prompt)
    if problem.tools or problem.images or any(len(message) > 2 for message in messages):
        return None
    roles = isinstance(problem.prompt, str), *(message["role"] for message in messages)
    if roles not in frames:
        probes = [message | {"content": f"{_PROBE}{at}x"} for at, message in enumerate(messages)]
        blank = dataclasses.replace(problem, prompt=probes[0]["content"] if roles[0] else probes)
        rendered = template.render(blank)
        frames[roles] = (
            len(template.encode([blank])[0]),
            max(rendered.count(one["content"]) for one in probes),
        )
    text = " ".join(message["content"] for message in messages)
    try:  # a tokenizer may normalise one character to several
        size = max(len(text.encode()), len(unicodedata.normalize("NFKC", text).encode()))
    except UnicodeError:
        return None
    return frames[roles][0] + frames[roles][1] * size
