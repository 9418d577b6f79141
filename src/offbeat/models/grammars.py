"""Finds the tokens that a grammar allows, with llguidance.

They can be most of the vocabulary, so they are never recorded. The learner replays the grammar, as the sampler did.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.errors import InputError, require
from offbeat.models.hardware import upload
from offbeat.samples import TrainSample

Speaker = Any  # a model or a renderer, which both have a `tokenizer` and `end_tokens`


@functools.lru_cache(4)
def _vocabulary(tokenizer: Any, end_tokens: frozenset[int]) -> Any:
    require("response_format and tool_choice need llguidance, which", "llguidance", "serve")
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(tokenizer, eos_token=sorted(end for end in end_tokens if end < len(tokenizer)))
    except ValueError as error:
        raise InputError(f"Decoding cannot be constrained with this model's tokenizer: {error}") from None


@functools.lru_cache(64)
def _compiled(vocabulary: Any, grammar: str) -> Any:
    from llguidance import LLMatcher

    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():
        cause = matcher.get_error().strip().partition("\n")[0][:400]
        raise InputError(f"Decoding cannot be constrained to this schema: {cause}")
    return matcher


def special_tokens(speaker: Speaker) -> dict[str, int]:
    """Gives the tokens that match no text in a grammar, so that it must name them by id."""
    vocabulary = _vocabulary(speaker.tokenizer, frozenset(speaker.end_tokens))
    added = speaker.tokenizer.get_added_vocab()
    return {text: token for text, token in added.items() if vocabulary.is_special_token(token)}


class Matcher:
    """A matcher follows one turn through a grammar. Each call gives it the turn's tokens so far."""

    def __init__(self, speaker: Speaker, grammar: str) -> None:
        vocabulary = _vocabulary(speaker.tokenizer, frozenset(speaker.end_tokens))
        self._state, self._seen = _compiled(vocabulary, grammar).deep_copy(), 0

    def allowed(self, drawn: Any) -> bytes:
        """Gives a bit for each token that may come next. Where the grammar cannot go on, those are the end tokens."""
        self._follow(drawn)
        return self._state.compute_bitmask()

    def is_complete(self, drawn: Any) -> bool:
        self._follow(drawn)
        return self._state.is_accepting()

    def _follow(self, drawn: Any) -> None:
        for token in drawn[self._seen :]:
            self._state.consume_token(int(token))
        self._seen = len(drawn)


def replay(speaker: Speaker, sample: TrainSample) -> list[bytes] | None:
    """Gives the tokens that were allowed at each of a sample's places, and no bytes where all were."""
    masks, distinct = [b""] * len(sample.token_ids), dict[bytes, bytes]()
    for start, end, grammar in sample.grammars:
        matcher = Matcher(speaker, grammar)
        for at in range(start, end):
            masks[at] = distinct.setdefault(mask := matcher.allowed(sample.token_ids[start:at]), mask)
    return masks if sample.grammars else None


def keep_allowed(logits: Tensor, masks: Sequence[bytes], also: Tensor | None = None) -> Tensor:
    """Sets to −∞ the logits of the tokens that each row's mask leaves out, apart from that row's token in `also`."""
    width = logits.shape[1]
    packed = np.zeros(
        (len(masks), -(-width // 8)), np.uint8
    )  # a model may have more logits than there are tokens
    for row, mask in zip(packed, masks, strict=True):
        row[: len(mask) or None] = np.frombuffer(mask, np.uint8)[: len(row)] if mask else 255
    (bits,) = upload(logits.device, np.unpackbits(packed, 1, width, "little"))
    if also is not None:
        bits = bits.scatter(1, also[:, None], 1)
    return logits.masked_fill(bits == 0, -torch.inf)
