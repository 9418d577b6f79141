"""This module puts the words around a value into English, so that one set of rules reads any language."""

import re

# Scripts that put no spaces between words: Chinese, Japanese and Thai, and Korean, which joins units to numbers.
_UNSPACED = "\u0e00-\u0e4f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_PUNCTUATION = str.maketrans(
    {"。": ". ", "，": ", ", "：": ": ", "；": "; ", "！": "! ", "？": "? ", "।": ". "}
)

_ANSWER = (
    r"\b(?:respuesta|réponse|antwort|resposta|risposta|antwoord|odpowiedź|ответ|відповідь|cevap|jawaban(?:nya)?|jibu"
    r"|đáp án|الجواب|الإجابة|उत्तर|উত্তর)(?: (?:finale?|correct[ae]|correta|corretta))?"
    r"(?: (?:es|est|ist|lautet|é|è|to|adalah|ni|là|هو|هي|है|হল)(?!\w)| ?[:—])"
    r"|(?:答案|答え|正解|정답|답|คำตอบ)(?:\*\*)? ?(?:[应就]?该?[是为為选]|は|은|คือ|:)|答:|故选|应选"
)
_MEANINGS = [
    (re.compile(pattern), f" {english} ")
    for pattern, english in [
        ("不是|不等于|不到|至少|至多|最多|最少|大于|小于|超过|以上|以下|ではな|아니", "not"),
        (r"(?<=\s)(?:nicht|pas|не|não|mindestens|au moins|al menos|no es)(?= \S?\d)", "not"),
        (
            r"或者?是?|还是|也许|または|또는|หรือ|(?<=\s)(?:oder|ou|или|oppure|veya|atau)(?= )|(?<=\d )o(?= \d)",
            "or",
        ),
        (r"[和与と](?= ?[-\d$\\A-Z])|(?<=\d )(?:und|et|и)(?= \d)", "and"),
        ("等于|[是为為は]", "is"),
    ]
]
# Plain text with none of these needs no change, and most responses are such.
_LATIN_HINTS: tuple[str, ...] = (
    "spuesta",
    "sposta",
    "antwo",
    "cevap",
    "jawaban",
    "jibu",
    "nicht",
    "mindestens",
    "moins",
    "menos",
)
_LATIN_HINTS += (" pas ", " no es ", " oder ", " ou ", " oppure ", " veya ", " atau ", " o ", " und ", " et ")
_MARKER = re.compile(_ANSWER, re.IGNORECASE)
_OTHER_WORDS = re.compile(f"[{_UNSPACED}]+")
_NEGATIVE = re.compile(r"[负負] ?(?=\d)")


def in_english(text: str) -> str:
    """Rewrites the words that matter beside a value: `答案是18元。` gives `answer is 18 words .`."""
    if text.isascii() and not any(map(text.lower().__contains__, _LATIN_HINTS)):
        return text
    text = _MARKER.sub(" answer is ", text.translate(_PUNCTUATION))
    if not re.search(r"\d|\b[A-Z]\b", text, re.ASCII):  # the words are then the answer itself
        return text
    for pattern, english in _MEANINGS:
        text = pattern.sub(english, text)
    return re.sub(" +", " ", _OTHER_WORDS.sub(" words ", _NEGATIVE.sub("-", text)))
