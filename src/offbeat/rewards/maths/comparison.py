"""This module compares an answer with the gold, from lists, regions, equations and tuples down to values.

This can take any length of time, so it runs only in the worker.
"""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from offbeat.rewards.maths import rewriting, symbolic
from offbeat.rewards.maths.answers import ParsedAnswer, parse_answer, quick_match
from offbeat.rewards.maths.brackets import split_outside
from offbeat.rewards.maths.lists import read_tuple, split_items
from offbeat.rewards.maths.notation import strip_spaces
from offbeat.rewards.maths.numbers import is_unworked_arithmetic, read_number, same_number
from offbeat.rewards.maths.regions import LOOKS_LIKE_REGION, VARIABLE, Span, read_chain, read_region
from offbeat.rewards.maths.times import same_time
from offbeat.rewards.maths.words import as_words

T = TypeVar("T")

LONGEST_PRODUCT = 3  # more letters than in `xyz` make a word
# Three letters or fewer are a product if they have no vowel, or if all are letters that algebra is written in.
_PRODUCT = re.compile(r"[^aeiouy]+|[u-z]+|[a-d]+[x-z]*")

_FUNCTION = re.compile(rf"({VARIABLE}) ?\( ?([a-z]) ?\)")
# What an answer may be assigned to: x, S_n, f(x), (x, y), AB, \angle ABC.
_NAME = re.compile(
    rf"{VARIABLE} ?(?:\([\w, ]*\))?|\( ?{VARIABLE}(?: ?, ?{VARIABLE})+ ?\)|(?:\\angle ?)?[A-Z]{{1,3}}|"
)


def is_right(answers: Sequence[str], gold: str) -> bool:
    """Says whether every answer offered equals the gold, or together they list what the gold lists."""
    wanted, parsed = parse_answer(gold), [parse_answer(answer) for answer in answers]
    if all(_same_however_written(one, wanted) for one in parsed):
        return True
    together = [item for one in parsed for item in one.items]
    return len(parsed) > 1 and _same_list(together, wanted.items)


def _same_answer(answer: ParsedAnswer, gold: ParsedAnswer) -> bool:
    return bool(quick_match(answer, gold)) or _same_list(answer.items, gold.items)


def _same_however_written(answer: ParsedAnswer, gold: ParsedAnswer) -> bool:
    def same(pair: tuple[str, str]) -> bool:
        return _same_answer(*map(parse_answer, pair))

    if lengths := rewriting.written_out(answer.text, gold.text):
        return all(map(same, lengths))
    return _same_answer(answer, gold) or any(map(same, rewriting.renamings(answer.text, gold.text)))


def _same_list(answer: list[str], gold: list[str]) -> bool:
    if any(LOOKS_LIKE_REGION.search(item) for item in answer + gold):
        spans, gold_spans = read_region(answer), read_region(gold)
        if spans and gold_spans:
            return _same_members(spans, gold_spans, _same_span)
    if _same_members(answer, gold, _same_item):
        return len(set(gold)) == len(gold) or len(answer) == len(gold)  # a gold may repeat a value on purpose
    # The gold `1, 2` may be given as the pair `(1, 2)`, and the gold `(1, 2)` as `x = 1, y = 2`.
    if len(answer) == 1 < len(gold):
        return _same_item(answer[0], f"({','.join(_value_of(item) for item in gold)})")
    if len(gold) == 1 < len(answer) == len({item.partition("=")[0] for item in answer if "=" in item}):
        return _same_item(f"({','.join(_value_of(item) for item in answer)})", gold[0])
    return False


def _same_members(answer: Sequence[T], gold: Sequence[T], same: Callable[[T, T], bool]) -> bool:
    nothing_extra = all(any(same(one, wanted) for wanted in gold) for one in answer)
    return nothing_extra and all(any(same(one, wanted) for one in answer) for wanted in gold)


def _same_in_order(answer: Sequence[str], gold: Sequence[str]) -> bool:
    return len(answer) == len(gold) and all(map(_same_item, answer, gold))


def _same_span(answer: Span, gold: Span) -> bool:
    same_variable = None in (answer.variable, gold.variable) or answer.variable == gold.variable
    ends_match = _same_in_order([answer.low, answer.high], [gold.low, gold.high])
    return same_variable and answer.brackets == gold.brackets and ends_match


def _value_of(item: str) -> str:
    return split_outside(item, "=")[-1]


def _same_item(answer: str, gold: str) -> bool:
    if strip_spaces(answer) == strip_spaces(gold):
        return True
    chain, gold_chain = read_chain(answer), read_chain(gold)
    if chain or gold_chain:
        return bool(chain and gold_chain and _same_inequality(chain, gold_chain))
    sides, gold_sides = split_outside(answer, "="), split_outside(gold, "=")
    if len(gold_sides) == 1:
        return _same_value(sides[-1], gold)
    return _same_equation(sides, gold_sides)


def _same_inequality(answer: tuple[list[str], list[bool]], gold: tuple[list[str], list[bool]]) -> bool:
    (terms, strict), (gold_terms, gold_strict) = answer, gold
    if strict != gold_strict:
        return False
    if _same_in_order(terms, gold_terms):
        return True
    return len(terms) == 2 and symbolic.proportional(terms, gold_terms, same_sign=True)


def _same_equation(sides: list[str], gold: list[str]) -> bool:
    """Compares with a gold equation: `3` answers `x = 3`, but `2x - y + 7 = 0` takes one with the same solutions."""
    gold_names_a_value = _NAME.fullmatch(gold[0]) or not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", gold[0])
    if len(sides) == 1:
        if gold_names_a_value:
            return _same_value(sides[0], gold[-1])
        is_identity = symbolic.same_value(sides[0], gold[-1]) and symbolic.same_value(gold[0], gold[-1])
        return is_identity or symbolic.solves_for_y(sides[0], gold)
    function, gold_function = _FUNCTION.fullmatch(sides[0]), _FUNCTION.fullmatch(gold[0])
    if function and gold_function:  # f(x) = x is f(z) = z
        renamed = re.sub(rf"(?<![\\a-zA-Z]){function[2]}(?![a-zA-Z])", gold_function[2], sides[-1])
        return function[1] == gold_function[1] and _same_value(renamed, gold[-1])
    names = {strip_spaces(sides[0]), strip_spaces(gold[0])}
    if (len(names) == 1 or ("y" in names and (function or gold_function))) and _same_value(
        sides[-1], gold[-1]
    ):
        return True
    if symbolic.proportional([sides[0], sides[-1]], [gold[0], gold[-1]]):
        return True
    return sides[0] == "y" and symbolic.solves_for_y(sides[-1], gold)


def _same_value(answer: str, gold: str) -> bool:
    if strip_spaces(answer) == strip_spaces(gold):
        return True
    entries, gold_entries = read_tuple(answer), read_tuple(gold)
    if entries and gold_entries and entries[0] == gold_entries[0]:
        if entries[0] == "{}":
            return _same_list(split_items(answer), split_items(gold))
        return _same_in_order(entries[1], gold_entries[1])
    if entries or gold_entries:
        return False
    # Read as a product of letters, a word would match any of its anagrams.
    if (word := as_words(gold)) and max(map(len, word.split())) > LONGEST_PRODUCT:
        return as_words(answer) == word
    if word and len(word) > 1 and as_words(answer) and not _PRODUCT.fullmatch(word):
        return as_words(answer) == word
    if (same := same_time(answer, gold)) is not None:
        return same
    number, gold_number = read_number(answer), read_number(gold)
    if number and gold_number:
        return same_number(number, gold_number)
    if gold_number and is_unworked_arithmetic(answer):
        return False
    return symbolic.same_value(answer, gold)
