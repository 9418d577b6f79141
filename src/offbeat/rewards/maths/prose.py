"""This module picks values out of sentences, for responses that use no box."""

import re
from itertools import groupby

from offbeat.rewards.maths.numbers import is_unworked_arithmetic
from offbeat.rewards.maths.words import CHANGES_MEANING, FUNCTION_NAMES

MAX_SENTENCES = 40  # read from the end of a response that marks no answer
MAX_SENTENCE_LENGTH = 1000

LIST_NUMBERING = re.compile(
    r"^[ \t#*>]*+(?:\(?\d{1,2}[.)]\**+(?=[ \t]+\S)|[-•](?= ))"
    r"|\b(?:step|rule|case|part|method) \d{1,2}\b[:.]?",
    re.IGNORECASE | re.MULTILINE,
)
# Two dollar signs are prices, not delimiters, when the second starts a number: "$5 and $6".
_SPAN = r"\$\$.{1,600}?\$\$|\\\[.{1,600}?\\\]|\\\(.{1,600}?\\\)|(?<!\\)\$[^$\n]{1,600}?(?<!\\)\$(?!\d)"
_SENTENCE = re.compile(rf"(?:{_SPAN}|[^\n.?!]|[.?!](?![\s*]|$)|(?<=\d)!(?= *[-+=/]))++[.?!]?", re.DOTALL)
_TOKEN = re.compile(rf"(?:{_SPAN}|\\(?:text|mbox)\{{[^{{}}]*\}}|\S)++", re.DOTALL)
_WORD = re.compile(r"[(\"'“]*+(?:[^\W\d_]{2}[^\W\d_'’-]*+|I(?=['’]))(?:['’/-][^\W\d_]++)*+[)\"'”,;:]*+")
_BOLD = re.compile(r"\*\*(?!\s)([^*\n]{1,200})\*\*(?!\d)")
_NOISE = re.compile(r"<<[^<>\n]{0,200}>>|(?<!\d)\*\*|\*\*(?!\d)|__|`")  # GSM8K's calculator notes, Markdown
_VERB = re.compile(r"\b(?:is|are|was|were|be|equals?|gives?|get|makes)\b|:(?!\d)")
_REASON = re.compile(r"\b(?:because|since|which|when|where|as|so|if|after)\b")
_SUM_WITH_UNITS = re.compile(r"\$?[\d,.]++ [a-z/]{2,}+ [-+*/x×] [^=]*+=")  # 15 jars * 8 pints =
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively)\b", re.IGNORECASE)
_JOINS = re.compile(rf"{_ALTERNATIVE.pattern}|\band$|,$|^to$", re.IGNORECASE)


def holds_value(text: str) -> bool:
    return bool(re.search(r"[\d$\\π∞]", text))


def stated_answer(text: str) -> str:
    """Returns the answer at the start of the text that follows a marker: ` 42 apples. Next` gives `42`."""
    first, second, *_ = [*_sentences(text[: 2 * MAX_SENTENCE_LENGTH].lstrip(": \n")), "", ""]
    if second and (not first.strip(":* ") or first.endswith(":")):
        first = second
    elif _ALTERNATIVE.match(second):
        first = f"{first.rstrip('.?!')} {second}"
    clause = _NOISE.sub("", first).strip(" .?!:*")
    # "Final answer: the cost of 3 pens is $6" concludes with 6, but "6, as 2 * 3 is 6" starts with it.
    if re.match(r"[A-Za-z]{2}", clause) and (conclusion := _conclusion(first)):
        return conclusion
    claim = _REASON.split(clause)[0]
    if worked := _SUM_WITH_UNITS.match(claim):
        claim = claim[worked.end() :]
    return _leading_values(claim) or clause


def stated_claim(text: str) -> str:
    """Returns the line that follows a marker, and the next too if that offers an alternative."""
    first, second, *_ = [*filter(str.strip, text[:MAX_SENTENCE_LENGTH].lstrip(":* \n").splitlines()), "", ""]
    return f"{first} {second}" if _ALTERNATIVE.match(second) else first


def conclusions(text: str) -> list[str]:
    """Returns the value in the last sentence that concludes something, and any rivals that earlier ones offer."""
    sentences = _sentences(LIST_NUMBERING.sub("", text))[-MAX_SENTENCES:]
    if len(sentences) == 1 and not holds_value(sentences[0]):
        return [sentences[0].rstrip(".!")]
    found = [(one, value) for one in sentences if (value := _conclusion(one, alone=len(sentences) == 1))]
    if not found:
        return []
    last, answer = found[-1]
    # "It is 41. It is 42." says the same thing of two values; so does "41. Or maybe 42."
    rivals = [
        value for one, value in found[:-1] if _wording_around(one, value) == _wording_around(last, answer)
    ]
    if _ALTERNATIVE.match(last):
        rivals += [value for _, value in found[-2:-1]]
    return [*rivals, answer]


def _sentences(text: str) -> list[str]:
    found = (match[0].strip() for match in _SENTENCE.finditer(text))
    return [sentence for sentence in found if sentence.strip("* ") and len(sentence) <= MAX_SENTENCE_LENGTH]


def _wording_around(sentence: str, value: str) -> str:
    before, _, after = sentence.rpartition(value)
    return (before + after).strip(" .!").lower()


def _conclusion(sentence: str, alone: bool = True) -> str:
    """Returns a sentence's result: `The sum of 34 and 8 is 42.` gives `42`. A question or undone sum has none."""
    clause = _NOISE.sub("", sentence).strip(" .!:*")
    if sentence.endswith("?") and not _ALTERNATIVE.match(sentence):
        return ""
    runs = _runs(clause)
    values = [run for is_value, run in runs if is_value]
    bold = [run for text in _BOLD.findall(sentence) for is_value, run in _runs(text) if is_value]
    equations = [index for index, (is_value, run) in enumerate(runs) if is_value and "=" in run]
    after_verb = _leading_values(_VERB.split(clause)[-1]) if _VERB.search(clause) else ""
    # A last sentence that was cut off may be on its way to the answer, or only be repeating the question.
    complete = alone or sentence.endswith((".", "!")) or (runs and runs[0][0])
    if len(values) > 1 and _ALTERNATIVE.search(clause):
        answer = " or ".join(_result(value) for value in values)
    elif len(bold) == 1:
        answer = bold[0]
    elif after_verb:
        answer = after_verb
    elif equations:
        answer = runs[equations[-1]][1]
    else:
        answer = _leading_values(clause) if len(values) == 1 and complete else ""
    return "" if is_unworked_arithmetic(answer.strip("$\\()[] ")) else _result(answer)


def _result(run: str) -> str:
    """Returns a calculation's result: `34 + 8 = 42` gives `42`. Equations in letters stay whole, as golds may."""
    left, _, right = run.rpartition("=")
    return run if re.search(r"[a-zA-Z,]", re.sub(r"\\[a-z]+|\d,\d| x ", "", left)) else right.strip("$ ")


def _leading_values(clause: str) -> str:
    """Returns the first value and those joined to it: `7 goats and 4 hens in 2 pens` gives `7 and 4`."""
    values: list[str] = []
    gap = ""
    for is_value, run in _runs(clause):
        if not is_value:
            gap = run
        elif not values and CHANGES_MEANING.search(gap):
            return f"\\text{{{gap}}} {run}"
        elif not values or _JOINS.search(gap) or values[-1].endswith(","):
            values.append(run)
            gap = ""
        else:
            break
    return " and ".join(value.strip(",;: ") for value in values)


def _runs(clause: str) -> list[tuple[bool, str]]:
    """Splits a clause into alternate stretches of words and of mathematics, and says which of them are values."""
    tokens = _TOKEN.findall(clause)
    is_word = [bool(_WORD.fullmatch(token)) and token not in FUNCTION_NAMES for token in tokens]
    for index, token in enumerate(tokens[:-1]):
        is_word[index] |= token in ("a", "A", "I") and is_word[index + 1]
    stretches = groupby(zip(is_word, tokens, strict=True), key=lambda pair: pair[0])
    runs = [(words, " ".join(token for _, token in pairs)) for words, pairs in stretches]
    return [(not words and holds_value(run), _without_aside(run)) for words, run in runs]


def _without_aside(run: str) -> str:
    """Drops an aside in brackets: `42 (34 + 8)` gives `42`, and so does `42 (3`, which went on in words."""
    aside = re.fullmatch(r"(\$?[\d.,]+%?) \((?:[^()]*|[^()]*\d ?[-+*/×=] ?\d[^()a-z]*\))", run)
    return aside[1] if aside else run
