"""This module holds the plain-text helpers that the built-in rewards share."""

import unicodedata

CLOSING_PUNCTUATION = ".,;:!?。、 "


def after_thinking(response: str) -> str:
    """Returns what follows the reasoning. The chat template may have opened the tag, so `</think>` is enough."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def canonical(text: str) -> str:
    """Normalises text: `" Billing. "` gives `"billing"`. Bare punctuation is kept, so that "?" is not "!"."""
    folded = unicodedata.normalize("NFC", text).casefold().strip()
    return folded.rstrip(CLOSING_PUNCTUATION) or folded
