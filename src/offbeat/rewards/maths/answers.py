"""This module parses answers for comparison, and settles the comparisons that need no algebra."""

import re
from dataclasses import dataclass
from functools import lru_cache

from offbeat.rewards.maths.lists import split_items
from offbeat.rewards.maths.notation import standardise, strip_spaces
from offbeat.rewards.maths.numbers import is_unworked_arithmetic, read_number, same_number
from offbeat.rewards.maths.regions import VARIABLE
from offbeat.rewards.maths.times import same_time
from offbeat.rewards.maths.words import as_words, drop_words, names_subject


@dataclass(frozen=True)
class ParsedAnswer:
    text: str  # in standard notation
    items: list[str]  # the values that it lists, without words

    @property
    def values(self) -> list[str]:
        return [item.rpartition("=")[2].strip() for item in self.items]  # `x = 3` has the value `3`


@lru_cache(maxsize=4096)
def parse_answer(answer: str) -> ParsedAnswer:
    if re.fullmatch(r"-?[0-9]+", answer):
        return ParsedAnswer(answer, [answer])
    text = standardise(answer)
    return ParsedAnswer(text, [_exact_part(item) for item in split_items(drop_words(text))])


def _exact_part(item: str) -> str:
    """Prefers the exact value: `\\sqrt{2} \\approx 1.41` gives `\\sqrt{2}`, but `x \\approx 1.41` gives `x = 1.41`."""
    exact, found, approximate = item.partition("\\approx")
    if found and re.fullmatch(rf"(?:{VARIABLE})? ?", exact):
        return f"{exact}={approximate}".strip("= ")
    return exact.strip()


def quick_match(answer: ParsedAnswer, gold: ParsedAnswer) -> bool | None:
    """Says whether an answer matches the gold, or returns None when that takes the full comparison."""
    if not answer.items or not gold.items:
        return False
    if strip_spaces(answer.text) == strip_spaces(gold.text):
        return True
    if (words := as_words(answer.text)) is not None and words == as_words(gold.text):
        return True
    if words is not None and names_subject(answer.text, gold.text):
        return True
    if (
        len(answer.items) == len(gold.items) == 1
        and (same := same_time(answer.values[0], gold.values[0])) is not None
    ):
        return same
    if len(gold.items) > 1 or (wanted := read_number(gold.items[0])) is None:
        return None
    numbers = [number for number in map(read_number, answer.values) if number is not None]
    if len(numbers) == len(answer.values):
        return all(same_number(number, wanted) for number in numbers)
    if words is not None and len(words) > 1:
        return False
    return False if any(not value or is_unworked_arithmetic(value) for value in answer.values) else None
