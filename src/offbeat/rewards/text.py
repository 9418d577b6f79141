"""This module finds the part of a response that the built-in rewards read, and normalises it."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from offbeat.chat.thinking import TAGS, opened_by
from offbeat.records import Trajectory

CLOSING_PUNCTUATION = ".,;:!?。、 "

_TAG_NAME = r"answer|ans|solution|final(?:[ _-]?answer)?|result|output|response"
_OPENING_TAG = rf"<(?:{_TAG_NAME})>|\[answer\]|<\|begin_of_(?:box|solution)\|>"
_CLOSING_TAG = rf"</(?:{_TAG_NAME})>|\[/answer\]|<\|end_of_(?:box|solution)\|>"
ANSWER_TAG = re.compile(
    rf"(?:{_OPENING_TAG})(?P<inside>(?:(?!{_OPENING_TAG}|{_CLOSING_TAG}).)*+)(?P<closer>{_CLOSING_TAG})?",
    re.IGNORECASE | re.DOTALL,
)
_ANY_TAG = re.compile(f"{_OPENING_TAG}|{_CLOSING_TAG}", re.IGNORECASE)
_TAIL = 16  # tokens before a response, which show whether the chat template has opened its thinking


def tagged_texts(trajectories: Sequence[Trajectory], tokenizer: Any) -> list[str]:
    """Returns each response with its tags of thinking and of answers, which `text` lacks if they are special tokens.

    Where the prompt opened the thinking, the response starts with that tag.
    """
    added = tokenizer.added_tokens_decoder if tokenizer is not None else {}
    special = {index: token.content for index, token in added.items() if token.special}
    tags = {index for index, text in special.items() if _is_part_of_tag(text)}

    def tagged(trajectory: Trajectory) -> str:
        if tags.isdisjoint(ids := trajectory.answer.token_ids):
            return trajectory.text
        return _decode(tokenizer, [one for one in ids if one in tags or one not in special])

    return [opening_tag(trajectory, tokenizer) + tagged(trajectory) for trajectory in trajectories]


def _is_part_of_tag(token: str) -> bool:
    return bool(_ANY_TAG.fullmatch(token)) or any(token in tag for tag in TAGS)


def opening_tag(trajectory: Trajectory, tokenizer: Any) -> str:
    """Returns the tag with which the prompt opens the thinking. One further back may only be mentioned."""
    prompt = trajectory.problem.prompt
    if tokenizer is not None and (ids := trajectory.answer.prompt_ids):
        prompt = _decode(tokenizer, ids[-_TAIL:])
    return opened_by(prompt) if isinstance(prompt, str) else ""


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def canonical(text: str) -> str:
    """Normalises text: `" Billing. "` gives `"billing"`. Bare punctuation is kept, so that "?" is not "!"."""
    folded = unicodedata.normalize("NFC", text).casefold().strip()
    return folded.rstrip(CLOSING_PUNCTUATION) or folded
