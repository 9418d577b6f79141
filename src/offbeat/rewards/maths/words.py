"""This module removes the words around a value: units, labels and conditions."""

import re
import string

from offbeat.rewards.maths.notation import TEXT_COMMAND

FUNCTION_NAMES = frozenset(["pi", "sqrt", "sin", "cos", "tan", "ln", "log", "exp", "mod"])

# With one of these, the words are part of the answer: "at least 5" is not 5.
CHANGES_MEANING = re.compile(
    r"\b(?:not|never|except|than|least|most|over|under|above|below|between|negative|minus|squared|cubed|half"
    r"|twice|root|thousand|[mb]illion|trillion|up to|or (?:more|less|fewer))\b|n['’]t\b",
    re.IGNORECASE,
)

_TEXT = re.compile(rf"{TEXT_COMMAND}\s*\{{([^{{}}]*)\}}(\s*\^\s*\{{-?\d\}})?")
_CONNECTIVE = re.compile(r"(?<![\\\w])(?:and|or)\b")
_CONDITION = re.compile(r"(?:,\s*)?(?:\\text\{\s*)?\bfor (?:all|any|every|each|some)\b[^,]*|, *\\forall[^,]*")
_LABEL = re.compile(r"(^|,)\s*(?:\\text\{)?\s*[A-Za-z]{3}[A-Za-z ]*+\d?\s*\}?\s*:\s*\}?")
_SHORT_UNITS = "cm|mm|km|kg|mg|ml|mL|ft|in|lb|oz|hr|sq|m/s|km/h"
_FOREIGN = r"[a-zA-Z]*+[À-ÖØ-öø-ɏ\u0400-\u0dff\u1e00-\u1eff][^\s\d,\\{}]*+"  # a word with a letter that no variable has
_BARE_WORDS = re.compile(
    rf"(?:^|(?<=[\d)}}%°,] ))(?:{_FOREIGN}|[A-Za-z][a-z]{{2,}}|{_SHORT_UNITS})(?: {_FOREIGN}| [A-Za-z]{{2,}})*+"
    rf"(?:\^\{{[23]\}})?"
    r"(?= *(?:$|,)| [\d\\-]\S)(?! - )|(?<=\d)(?:cm|km|kg|mm|ml)\b(?:\^\{[23]\})?$"
)


def as_words(text: str) -> str | None:
    """Returns an answer that is only words in lower case, or else None: `\\text{(Evelyn)}` gives `evelyn`."""
    bare = _TEXT.sub(r"\1\2", text).strip("(){} .")
    is_words = re.fullmatch(r"[^\W\d_](?:[^\W\d_]|[ '’,])*", bare)
    return " ".join(bare.casefold().split()) if is_words else None


def drop_words(text: str) -> str:
    """Drops the words beside values: `7 \\text{ goats and } 4 \\text{ hens}` gives `7 , 4`. Words alone are kept."""
    if CHANGES_MEANING.search(text.replace("\\over", "")):
        return text
    if as_words(text) is not None:
        return _CONNECTIVE.sub(",", _TEXT.sub(r"\1", text))
    text = _LABEL.sub(r"\1", _CONNECTIVE.sub(",", _CONDITION.sub("", _TEXT.sub(_free_connectives, text))))
    without_text = _TEXT.sub(_unit_or_symbol, text)
    without_text = re.sub(r"\s+", " ", re.sub(r"(?:(?:/|\\cdot|\\mu)\s*)*+\0[\0\s/]*", " ", without_text))
    return _BARE_WORDS.sub(_unless_product, without_text.strip()).strip() or text


def _free_connectives(match: re.Match[str]) -> str:
    """Moves "and" and "or" out of `\\text{}`, where they would be dropped with the other words."""
    parts = [f"\\text{{{part}}}" if part.strip(", ") else part for part in _CONNECTIVE.split(match[1])]
    return " , ".join(parts) + (match[2] or "")


def _unit_or_symbol(match: re.Match[str]) -> str:
    content, before = match[1].strip(), match.string[: match.start()].rstrip()
    is_subscript = before.endswith(("_", "_{"))
    is_symbol = content in ("e", "i") or (len(content) == 1 and not re.search(r"[\w})/°]$|\\cdot$", before))
    if is_subscript or is_symbol or re.search(r"\d", content):
        return f" {content}{match[2] or ''}"
    if half_of_day := re.fullmatch(r"([ap])\.?m\.?", content.lower()):
        return f" {half_of_day[1]}m"
    return "\0"


def _unless_product(match: re.Match[str]) -> str:
    """Drops a matched word, unless it is a product of variables such as `abc` or `xyz`."""
    is_product = match[0] in string.ascii_lowercase or (
        len(match[0]) > 4 and match[0].isascii() and not re.search("[aeioum]", match[0])
    )
    return match[0] if is_product else ""


def names_subject(answer: str, gold: str) -> bool:
    """Says whether an answer is the name that a gold sentence is about: `Petya` in `Petya will win`."""
    name, sentence = (_TEXT.sub(r"\1", text).strip("{} ") for text in (answer, gold))
    if (
        as_words(gold) is None
        or CHANGES_MEANING.search(sentence)
        or re.search(r"\b(?:lose|lost|cannot)", sentence)
    ):
        return False
    subject = re.match(r"([A-Z][a-z]{2,}) (?:will|can|has|wins|won|[a-z]{3,}ed)\b", sentence)
    return bool(subject and subject[1] == name and name not in ("The", "They", "There", "This", "You"))
