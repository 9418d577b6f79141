"""This module finds what a response offers as its final answer. All that it offers must then be right."""

import re
from collections.abc import Callable
from itertools import zip_longest

from offbeat.boxed import box_content
from offbeat.chat.thinking import after_thinking
from offbeat.rewards.letters import picked_letters
from offbeat.rewards.maths import prose
from offbeat.rewards.maths.languages import in_english
from offbeat.rewards.maths.notation import MAX_ANSWER_LENGTH, standardise
from offbeat.rewards.maths.number_words import scaled_in_digits
from offbeat.rewards.maths.numbers import read_number
from offbeat.rewards.text import ANSWER_TAG

MAX_PROSE_LENGTH = 20_000  # without a box, only this much of the response's end is read

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*+(?:(\{)|([^\s${]+))")
_PLACEHOLDER = re.compile(
    r"\\phantom.*|(?:\\text\{)?[\s<]*+(?:(?:your |final )*answer(?: here)?|\.\.\.)?[\s>}]*", re.I
)
_OR_ELSE = re.compile(r"(?:[ $.,(*]|\\[)\]]|\\text\{)*+(?:(?:or|maybe|perhaps)\b[ }]*)++(?=[-$\\\d])", re.I)
_HALF_OF_DAY = re.compile(r"(?<=\d:\d\d) ?([ap])\.?m\b", re.IGNORECASE)
_OPTION_IS_RIGHT = re.compile(
    r"\b(?:correct|right|best) (?:option|choice)[* ]*+(?:is\b|:)|\bI (?:choose|pick|select)\b"
    r"|(?=(?:[Oo]ption |\()[A-Z]\b[)* ]*+is (?:the )?(?:correct|right|best|answer)\b)"
    r"|^####(?= *\(?[A-Z]\)?\s*\Z)",
    re.MULTILINE,
)
_CLOSING_OPTION = re.compile(r"\b(?:is|be|[Ss]o|[Tt]herefore|[Tt]hus),? ([*(]*+[A-Z][*).!\s]*+)\Z")
_MARKER = re.compile(
    r"(?P<final>"
    r"####(?=[ \t]*+(?!\d+[.)] +[*A-Za-z])[-+$\\(.\d])"  # not a Markdown heading
    r"|<answer>"
    r"|^A:(?=[^\n]*+\s*+\Z)"
    r"|\bfinal answer[* ]*+(?:is\b|:|=|(?=\n))"
    r")|\banswers?(?: to [^\n.:=]{1,60}?)?[* ]*+(?:(?:is|are|(?:would|should|must|will) be)\b|:|=)",
    re.IGNORECASE | re.MULTILINE,
)


def offered_answers(response: str) -> list[str]:
    """Returns the answers in boxes, or else after "final answer", "the answer is" or in the last sentence.

    A weaker statement before a stronger one is working. After it, it is a second answer.
    """
    text = _with_one_tag(after_thinking(response))
    if _BOX.search(text):
        boxes, rest = _boxes(text)
        if boxes or not rest:
            return list(dict.fromkeys(boxes + _answers_after_box(_as_prose(rest[:MAX_PROSE_LENGTH]))))
    text = _as_prose(text[-MAX_PROSE_LENGTH:])
    answers = _strongest(_statements(text))
    values = [answer for answer in answers if prose.holds_value(answer)]  # not "the answer is correct"
    return list(dict.fromkeys(values or answers or prose.conclusions(text)))


def offered_letters(response: str) -> list[frozenset[str]]:
    """Returns the options that each answer picks, by the same order of strength. It is empty if none is picked."""
    text = _with_one_tag(after_thinking(response))
    boxes, rest = _boxes(text)
    rest = _as_prose(rest[-MAX_PROSE_LENGTH:])
    claims = _strongest(_statements(_OPTION_IS_RIGHT.sub("answer: ", rest), prose.stated_claim))
    if boxes:
        claims += re.findall(r"\A[\s$.,*]*+(?:or|maybe|perhaps)\b(.*)", rest)
        return [*map(picked_letters, map(in_english, boxes)), *filter(None, map(picked_letters, claims))]
    return list(filter(None, map(picked_letters, claims or [rest, *_CLOSING_OPTION.findall(rest)])))


def _with_one_tag(text: str) -> str:
    """Writes each kind of answer tag as `<answer>`, and drops those that hold a whole solution or a tool's result."""

    def rewrite(tag: re.Match[str]) -> str:
        name, inside = tag[0].partition(">")[0].lower(), tag["inside"]
        is_solution = name.endswith(("solution", "solution|", "response")) and re.search(
            r"\n|[.!] ", inside.strip()
        )
        is_passing = name.endswith(("result", "output")) and text[tag.end() : tag.end() + 100].strip()
        return f"\n{inside}\n" if is_solution or is_passing else f"<answer>{inside}</answer>"

    return ANSWER_TAG.sub(rewrite, text)


def _as_prose(text: str) -> str:
    """Joins to each number the words that are part of its value, since the others are dropped."""
    return in_english(_HALF_OF_DAY.sub(r"\1m", scaled_in_digits(text)))


def _strongest(statements: list[tuple[str, bool]]) -> list[str]:
    first_final = next((index for index, (_, final) in enumerate(statements) if final), 0)
    return [answer for answer, _ in statements[first_final:]]


def _boxes(text: str) -> tuple[list[str], str]:
    """Returns each box's content, and the text after the last. A box that never closes takes the rest with it."""
    contents: list[str] = []
    position = 0
    while box := _BOX.search(text, position):
        content = box_content(text, box.start(1)) if box[1] else box[2].rstrip(".,")
        if content is None:
            return contents, ""
        position = box.end() + (len(content) + 1 if box[1] else 0)
        if not _PLACEHOLDER.fullmatch(content):  # an echo of the prompt's "put it in \boxed{}"
            contents.append(content.strip())
    return contents, text[position:]


def _answers_after_box(rest: str) -> list[str]:
    """Returns the values offered after the last box, as in `\\boxed{5} or 7` or a later "the answer is 7"."""
    answers = [answer for answer, _ in _statements(rest)]
    if alternative := _OR_ELSE.match(rest):
        answers.append(prose.stated_answer(rest[alternative.end() :]))
    # A later formula is more often a check or a second method than a second answer.
    return [answer for answer in answers if read_number(standardise(answer[:MAX_ANSWER_LENGTH]))]


def _statements(text: str, read: Callable[[str], str] = prose.stated_answer) -> list[tuple[str, bool]]:
    """Returns each stated answer, and whether it follows "####" or "final answer" and not a mere "the answer is"."""
    markers, statements = list(_MARKER.finditer(text)), []
    for marker, following in zip_longest(markers, markers[1:]):
        claim = text[marker.end() : following.start() if following else None].partition("</answer>")[0]
        if answer := read(claim):
            statements.append((answer, bool(marker["final"])))
    return statements
