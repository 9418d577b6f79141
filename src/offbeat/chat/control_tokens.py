"""This module keeps control tokens, such as <|im_end|>, as plain text where they stand in a message.

Each is swapped for a stand-in while the chat template runs, so that it can be told from the template's own.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

_MARK = f"text{secrets.randbits(64)}x"  # no message can guess it, and no template escapes it
_STAND_IN = re.compile(rf"{_MARK}([0-9a-f]+){_MARK}")
_LEAD = "\ue000"  # a private character, which merges with nothing


class ControlTokens:
    """This is a set of tokens that only the chat template may write."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = sorted(tokens, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, self.tokens)) or "(?!)")

    def hidden(self, value: Any) -> Any:
        """Swaps the control tokens in text, or in any lists and dicts of it, for their stand-ins."""
        if isinstance(value, str):
            return self.pattern.sub(lambda token: f"{_MARK}{token[0].encode().hex()}{_MARK}", value)
        if isinstance(value, dict):
            return {self.hidden(key): self.hidden(item) for key, item in value.items()}
        return list(map(self.hidden, value)) if isinstance(value, list) else value


def control_tokens(tokenizer: Any, written: str, spared: Iterable[str] = ()) -> ControlTokens:
    """Collects the special tokens, and the other added ones that stand in `written`, apart from `spared`."""
    added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
    plain = {token.content for token in added if token.content in written} - set(spared)
    return ControlTokens(plain | {token.content for token in added if token.special})


def encode(tokenizer: Any, text: str, after: str = "") -> list[int]:
    """Encodes rendered text as it stands after the text `after`, and spells out each stand-in's token."""
    first, *rest = _STAND_IN.split(text)
    ids = _continued(tokenizer, first, after) if after else _encode(tokenizer, first)
    for token, following in zip(rest[::2], rest[1::2], strict=True):
        ids += _spelled(tokenizer, bytes.fromhex(token).decode()) + _continued(tokenizer, following)
    return ids


def _spelled(tokenizer: Any, token: str) -> list[int]:
    ids = _continued(tokenizer, token, split_special_tokens=True)
    if tokenizer.convert_tokens_to_ids(token) in ids:  # the tokenizer does not call it special
        return _continued(tokenizer, token[:1]) + _continued(tokenizer, token[1:])
    return ids


def _continued(tokenizer: Any, text: str, after: str = _LEAD, **options: bool) -> list[int]:
    """Encodes text from the middle of a chat, where SentencePiece must not put a space in front."""
    for lead in dict.fromkeys(
        [after, _LEAD]
    ):  # the ids before are fixed, even if they could merge with the text
        before, ids = _encode(tokenizer, lead), _encode(tokenizer, lead + text, **options)
        if ids[: len(before)] == before:
            return ids[len(before) :]
    return _encode(tokenizer, text, **options)


def _encode(tokenizer: Any, text: str, **options: bool) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)
