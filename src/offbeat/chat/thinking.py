"""This module knows the tags between which models think. Rewards, calls and supervised targets all read it."""

import re

THINKING = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<thinking>": "</thinking>",
    "<start_working_out>": "<end_working_out>",
    # gpt-oss, Muse and Inkling write a turn as several messages, so the header of the answer ends the thinking.
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
    "to=self<|message|>": "to=user<|message|>",
    "<|content_thinking|>": "<|content_text|>",
}
TAGS = (*THINKING, *THINKING.values())

_OPENER = re.compile("|".join(map(re.escape, THINKING)))
_CLOSER = re.compile("|".join(map(re.escape, THINKING.values())))


def after_thinking(response: str) -> str:
    """Returns what follows the reasoning, and nothing of reasoning that never ends. A closing tag alone is enough."""
    return _OPENER.split(_CLOSER.split(response)[-1], maxsplit=1)[0]


def ends_in_thinking(response: str) -> bool:
    return bool(_OPENER.search(_CLOSER.split(response)[-1]))


def opened_by(context: str) -> str:
    """Returns the opening tag that a context ends on, or "". One further back may only be mentioned in a message."""
    context = context.rstrip()
    return next((tag for tag in THINKING if context.endswith(tag)), "")
