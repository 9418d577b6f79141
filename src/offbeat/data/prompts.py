"""This module renders a problem as the model sees it, with its chat template, tools and one start token."""

import logging
from collections.abc import Sequence
from typing import Any

from offbeat.config import Data
from offbeat.data.chat import ChatTemplate
from offbeat.errors import InputError
from offbeat.records import Problem, Prompt

_BATCH = 1024  # the tokenizer's by-products, such as offsets, are several times the size of the ids


def render_prompt(problem: Problem, tokenizer: Any, data: Data) -> str:
    return ChatTemplate(tokenizer, data).render(problem)


def encode_prompt(problem: Problem, tokenizer: Any, data: Data) -> list[int]:
    return ChatTemplate(tokenizer, data).encode([problem])[0]


def encode_prompts(
    problems: Sequence[Problem],
    tokenizer: Any,
    data: Data,
    max_prompt_tokens: int | None,
    what: str,
    why: str = "",
) -> list[Prompt]:
    """Tokenises problems, and drops and reports those over the limit, since a cut prompt is another problem."""
    template = ChatTemplate(tokenizer, data)
    kept, too_long = [], []
    for start in range(0, len(problems), _BATCH):
        batch = problems[start : start + _BATCH]
        for problem, ids in zip(batch, template.encode(batch), strict=True):
            if max_prompt_tokens is None or len(ids) <= max_prompt_tokens:
                kept.append(Prompt(problem, ids))
            else:
                too_long.append((problem.origin, len(ids)))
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
