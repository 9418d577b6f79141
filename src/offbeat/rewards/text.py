"""Plain-text helpers that the built-in rewards share, and the `exact` reward."""

import unicodedata

CLOSING_PUNCTUATION = ".,;:!?。、 "


def after_thinking(response: str) -> str:
    """What follows the reasoning. The chat template may have opened the tag, so `</think>` is enough."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def canonical(text: str) -> str:
    """`" Billing. "` gives `"billing"`. Text that is all punctuation is kept, so that "?" is not "!"."""
    folded = unicodedata.normalize("NFC", text).casefold().strip()
    return folded.rstrip(CLOSING_PUNCTUATION) or folded
