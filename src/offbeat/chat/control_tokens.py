"""This module keeps control tokens, such as <|im_end|>, as plain text where they stand in a message.

Each is swapped for a stand-in while the chat template runs, so that it can be told from the template's own.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

_MARK = f"text{secrets.randbits(64)}x"  # no message can guess it, and no template escapes it
_STAND_IN = re.compile(rf"{_MARK}(\d+){_MARK}")
_LEAD = "\ue000"  # a private character, which merges with nothing


class ControlTokens:
    def __init__(self, tokenizer: Any, tokens: Iterable[str]) -> None:
        self.tokenizer, self.tokens = tokenizer, sorted(tokens, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, self.tokens)) or "(?!)")

    def hidden(self, value: Any) -> Any:
        """Swaps the control tokens in text, or in any lists and dicts of it, for their stand-ins."""
        if isinstance(value, str):
            return self.pattern.sub(lambda token: f"{_MARK}{self.tokens.index(token[0])}{_MARK}", value)
        if isinstance(value, dict):
            return {self.hidden(key): self.hidden(item) for key, item in value.items()}
        return list(map(self.hidden, value)) if isinstance(value, list) else value

    def encode(self, text: str) -> list[int]:
        """Encodes rendered text, and spells out each stand-in's token."""
        first, *rest = _STAND_IN.split(text)
        ids = self._encode(first)
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            ids += self._spelled(self.tokens[int(number)]) + self._continued(after)
        return ids

    def _spelled(self, token: str) -> list[int]:
        ids = self._continued(token, split_special_tokens=True)
        if self.tokenizer.convert_tokens_to_ids(token) in ids:  # the tokenizer does not call it special
            return self._continued(token[:1]) + self._continued(token[1:])
        return ids

    def _continued(self, text: str, **options: bool) -> list[int]:
        """Encodes text from the middle of a prompt, where SentencePiece must not put a space in front."""
        lead, ids = self._encode(_LEAD), self._encode(_LEAD + text, **options)
        return ids[len(lead) :] if ids[: len(lead)] == lead else self._encode(text, **options)

    def _encode(self, text: str, **options: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)


def control_tokens(tokenizer: Any, written: str, spared: Iterable[str] = ()) -> ControlTokens:
    """Collects the special tokens, and the other added ones that stand in `written`, apart from `spared`."""
    added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
    plain = {token.content for token in added if token.content in written} - set(spared)
    return ControlTokens(tokenizer, plain | {token.content for token in added if token.special})
