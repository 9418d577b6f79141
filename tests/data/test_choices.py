"""Multiple-choice sets are read as they are published."""

import pytest

from offbeat.config import Data
from offbeat.data import load_problems
from offbeat.errors import InputError

TEXTS = ["Rome", "Paris", "Oslo"]
SHOWN = "Q?\nA. Rome\nB. Paris\nC. Oslo"
PAIRS = [{"label": label, "text": text} for label, text in zip("ABC", TEXTS, strict=True)]
PUBLISHED = {
    "MMLU": {"question": "Q?", "subject": "x", "choices": TEXTS, "answer": 1},
    "MMLU-Pro": {"question": "Q?", "options": TEXTS, "answer": "B", "answer_index": 1},
    "ARC": {"question": "Q?", "choices": {"text": TEXTS, "label": list("ABC")}, "answerKey": "B"},
    "ARC by number": {"question": "Q?", "choices": {"text": TEXTS, "label": list("123")}, "answerKey": "2"},
    "ARC at first": {"question": {"stem": "Q?", "choices": PAIRS}, "answerKey": "B"},
    "OpenBookQA": {"question_stem": "Q?", "choices": PAIRS, "answerKey": "B"},
    "MedQA": {"question": "Q?", "options": dict(zip("ABCD", [*TEXTS, None], strict=True)), "answer": "Paris"},
    "AQuA": {"question": "Q?", "options": ["A)Rome", "B)Paris", "C)Oslo"], "correct": "B"},
    "AGIEval": {"query": SHOWN, "choices": ["(A)Rome", "(B)Paris", "(C)Oslo"], "gold": [1]},
    "C-Eval": {"question": "Q?", "A": "Rome", "B": "Paris", "C": "Oslo", "answer": "B"},
    "a CSV from pandas": {"question": "Q?", "choices": str(TEXTS), "answer": "1"},
    "a prompt": {"prompt": "Q?", "choices": TEXTS, "label": 1},
}


def read(*rows, **settings):
    return [(one.prompt, one.answer) for one in load_problems(list(rows), Data(**settings), "train")]


def asking(choices, *answers):
    return [{"question": "Q?", "choices": choices, "answer": answer} for answer in answers]


@pytest.mark.parametrize("name", PUBLISHED)
def test_options_are_lettered_and_the_gold_is_the_letter(name):
    assert read(PUBLISHED[name]) == [(SHOWN, "B")]


@pytest.mark.parametrize(
    ("choices", "answers", "golds"),
    [
        (TEXTS, [0, 2, -1, None], ["A", "C", None, None]),
        (TEXTS, [1, 3], ["A", "C"]),
        (TEXTS, ["(b)", "C. Oslo", "A, C"], ["B", "C", "A, C"]),
        (["1", "2", "3"], [1], ["B"]),
        (["1", "2", "3"], ["1"], ["A"]),
        ([10, 20], [20], ["B"]),
    ],
)
def test_the_whole_set_decides_how_its_golds_are_read(choices, answers, golds):
    assert [gold for _, gold in read(*asking(choices, *answers))] == golds


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (asking(TEXTS, 0, 3), "row 2: the answer '3' names none"),
        (asking("x or y", 0), "row 1: choices is 'x or y'"),
        (asking('["1", "2", "3"]', "1"), "options or their indices"),
    ],
)
def test_doubt_is_an_error(rows, message):
    with pytest.raises(InputError, match=message):
        read(*rows)


def test_templates_place_the_options():
    assert read(PUBLISHED["MMLU"], template="{prompt}\nPick.") == [(f"{SHOWN}\nPick.", "B")]
    assert read(PUBLISHED["MMLU"], template="{question}\n{choices}") == [(SHOWN, "B")]


def test_what_the_user_laid_out_is_left_alone():
    assert read(*asking(TEXTS, "Oslo"), template="{question} {choices}") == [("Q? Rome, Paris, Oslo", "Oslo")]
    assert read(*asking(TEXTS, "Oslo"), prompt_key="question") == [("Q?", "Oslo")]
    assert read({"prompt": "0) x 1) y", "choices": ["x", "y"], "answer": 1}) == [("0) x 1) y", "1")]
    assert read({"question": "0 + 1?", "a": 0, "b": 1, "answer": 1}) == [("0 + 1?", "1")]
