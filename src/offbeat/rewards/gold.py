"""This module answers questions about a gold answer, such as whether it suits a reward."""

import contextlib
import re
from collections.abc import Sequence

from offbeat.chat.calls import has_call_marker
from offbeat.config.rewards import BUILT_IN_REWARDS, SANDBOXED_REWARDS, Reward
from offbeat.records import Problem
from offbeat.rewards.builtin import SANDBOXED
from offbeat.rewards.maths.lists import split_items
from offbeat.rewards.maths.notation import MAX_ANSWER_LENGTH, standardise
from offbeat.rewards.maths.numbers import NUMBER_IN_TEXT, read_number
from offbeat.rewards.maths.prose import LIST_NUMBERING
from offbeat.rewards.maths.words import drop_words
from offbeat.rewards.tools.parsing import UnreadableGold, gold_calls

MAX_MATH_WORDS, MAX_EXACT_WORDS = 3, 20
MAX_GOLDS_RUN = 1000
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{3,}")


def unsuitable_gold(reward: Reward, problem: Problem) -> str | None:
    """Returns why a problem's gold does not suit a reward, or None if it does. Users' functions suit any gold."""
    gold = problem.answer
    if reward.fn not in BUILT_IN_REWARDS or reward.fn in SANDBOXED_REWARDS:
        return None
    if gold is None or not gold.strip():
        return "there is no gold answer"
    if reward.fn == "tool_call":
        try:
            gold_calls(gold)
        except UnreadableGold as error:
            return str(error)
        return None
    if gold.isdigit():
        return None
    if has_call_marker(gold) or "<response>" in gold or re.match(r'\s*\[?\s*\{\s*"', gold):
        return "the gold looks like a tool call; try reward=tool_call"
    words = _WORD.findall(re.sub(r"\\(?:begin|end)\{\w+\}", "", gold))
    if reward.fn == "exact":
        words = min((_WORD.findall(one) for one in problem.accepted), key=len, default=words)
        return "the gold is too long to be matched word for word" if len(words) > MAX_EXACT_WORDS else None
    if len(words) > MAX_MATH_WORDS or len(gold) > MAX_ANSWER_LENGTH:
        return "the gold is prose, not a final answer; set data.answer_key, or use your own reward"
    if any(len(word) > 3 for word in words) and not re.search(r"[\d\\$^=+(]", gold):
        return "the gold is a word, not a value; try reward=exact"
    return None


def gold_faults(reward: Reward, problems: Sequence[Problem]) -> list[str | None]:
    """Says for each problem why its gold does not suit a reward. Of golds that must be run, only the first are."""
    if reward.fn not in SANDBOXED_REWARDS:
        return [unsuitable_gold(reward, problem) for problem in problems]
    with contextlib.closing(SANDBOXED[str(reward.fn)](reward)) as grader:
        return grader.each(grader.gold_fault, problems[:MAX_GOLDS_RUN])


def states_answer(text: str, gold: str) -> bool:
    """Says whether text holds the gold as a value of its own: 42 is in "so 42." but not in "142" or "4.25"."""
    text, gold = standardise(LIST_NUMBERING.sub(" ", text)), standardise(gold)
    items = split_items(drop_words(gold))
    return bool(items) and all(_mentions(text, item) for item in items)


def _mentions(text: str, item: str) -> bool:
    item = item.rpartition("=")[2].strip()
    if (number := read_number(item)) is not None:
        found = (read_number(match[0]) for match in NUMBER_IN_TEXT.finditer(text))
        return any(other is not None and other.value == number.value for other in found)
    loosely_spaced = r"\s*".join(re.escape(character) for character in "".join(item.split()))
    flags = re.IGNORECASE if len(item) > 1 else re.NOFLAG  # the choice A is not the article a
    return bool(item and re.search(rf"(?<![\w\\]){loosely_spaced}(?!\w|\.\d)", text, flags))
