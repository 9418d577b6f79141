"""This module knows the tags between which models think, and finds what follows the thinking."""

import re

# Each row has an opener, its closer, and whether the pair parts a turn's `reasoning_content` from its `content`.
_TAGS = (
    ("<think>", "</think>", True),
    ("[THINK]", "[/THINK]", True),
    ("<|channel>thought", "<channel|>", True),
    (
        "<|channel|>analysis<|message|>",
        "<|channel|>final<|message|>",
        False,
    ),  # calls.py reads all its channels
    ("<seed:think>", "</seed:think>", False),
    ("◁think▷", "◁/think▷", False),
    ("<|START_THINKING|>", "<|END_THINKING|>", False),
    ("<|begin_of_thought|>", "<|end_of_thought|>", False),
    ("<thinking>", "</thinking>", False),
    ("<start_working_out>", "<end_working_out>", False),
)
THINKING = {opener: closer for opener, closer, _ in _TAGS}
TURN_THINKING = {opener: closer for opener, closer, parts_turn in _TAGS if parts_turn}

_OPENER = re.compile("|".join(map(re.escape, THINKING)))
_CLOSER = re.compile("|".join(map(re.escape, THINKING.values())))


def after_thinking(response: str) -> str:
    """Returns what follows the reasoning, and nothing of reasoning that never ends. A closing tag alone is enough."""
    return _OPENER.split(_CLOSER.split(response)[-1], maxsplit=1)[0]


def ends_in_thinking(response: str) -> bool:
    return bool(_OPENER.search(_CLOSER.split(response)[-1]))
