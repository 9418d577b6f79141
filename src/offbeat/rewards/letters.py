"""This module reads the letters that an answer to a multiple-choice question picks."""

import re

_MARKUP = re.compile(r"\\(?:text[a-z]*|math[a-z]+|mbox|q?quad|left|right)|\\[ ,;:!()\[\]]|[{}*$~`\"“”]")
_LEAD = re.compile(r"[\s:]*+(?:(?:the )?(?:option|choice|letter|选项) *+)?", re.IGNORECASE)
_OR = r"(?:or|maybe|perhaps|possibly|and/or)\b"
_JOIN = re.compile(rf"[\s.)\]]*+(?:(?:[,;/&、]|and\b|{_OR}|option\b)\s*+)++", re.IGNORECASE)
# A bare letter needs something after it that shows it to be neither a variable nor the article "A".
_PICK = re.compile(
    r"[(\[] ?([A-Za-z]) ?[)\]](?! ?[=^+/])|([A-Za-z])(?:\)|\.?\s*+\Z)"
    rf"|([A-Z])(?=[.:](?:\s|[A-Z][a-z])|[,;/&\n]|\s+(?:[(–—&]|- [A-Za-z]{{2}}|{_OR}|(?:and|because|since|as)\b"
    r"|is (?:the )?(?:correct|right|best|answer)|(?<!I )[A-Z][a-z]{2}))"
)
_VERDICT = re.compile(r"\s+(?:is|are|was|would|seems?)\b")  # "B, and C is wrong"
_REJECTION = re.compile(r"\s+(?:is|would be) (?:wrong|incorrect|false|not)\b")
_LATER_PICK = re.compile(
    r"(?<= )(?=[A-Z]\) \w)([A-Z])|"
    rf"(?:^|[,;]|\band\b|\b{_OR})\s*+\(?([A-Z])(?:\)|[.:] )|(?<!\b[A-Z] )\b{_OR} \(?([A-Z])\b(?!\W*\w)",
    re.MULTILINE,
)


def picked_letters(answer: str) -> frozenset[str]:
    """Returns the options that an answer opens with: "(B) Vitamin C" gives B, and "B) Paris or C) Rome" B and C."""
    text = _MARKUP.sub("", answer)
    letters: set[str] = set()
    position = lead.end() if (lead := _LEAD.match(text)) else 0
    while (pick := _PICK.match(text, position)) and not (letters and _VERDICT.match(text, pick.end())):
        letters.add((pick[1] or pick[2] or pick[3]).upper())
        joined = _JOIN.match(text, position := pick.end())
        if joined is None:
            break
        position = joined.end()
    if not letters or _REJECTION.match(text, position):
        return frozenset()
    later = {"".join(groups) for groups in _LATER_PICK.findall("_" + text[position:])}
    following = chr(ord(max(letters)) + 1)  # "A. Rome B. Paris" is a copy of the options
    return frozenset(letters | later | ({following} if f" {following}. " in text[position:] else set()))


def gold_letters(gold: str) -> frozenset[str]:
    """Returns the options that a gold such as `B`, `A, C` or `(B) Paris` names, and none for any other gold."""
    is_choice = re.fullmatch(
        r"\(?[A-Z]\)?(?:, ?[A-Z])*|\(?[A-Z]\) ?\w.*|\([a-z]\)", _MARKUP.sub("", gold).strip(), re.DOTALL
    )
    return picked_letters(gold) if is_choice else frozenset()
