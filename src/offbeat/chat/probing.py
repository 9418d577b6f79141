"""This module asks a chat template which tokens end a turn, and whether it takes plain text and pictures."""

from collections.abc import Mapping
from typing import Any

from offbeat.chat.messages import THOUGHT_KEYS
from offbeat.chat.prelude import TEXT_AS_PARTS

_PROBE = "offbeat_probe"
_USER = {"role": "user", "content": "Hello"}


def _render(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, **options | {"tokenize": False})
    except Exception:  # a template is a program, and may refuse these messages in any way
        return ""


def accept_plain_text(tokenizer: Any) -> None:
    """Make a template that shows only lists of parts show plain text too."""
    own, messages = tokenizer.chat_template, [{"role": "user", "content": _PROBE}]
    if not isinstance(own, str) or _PROBE in _render(tokenizer, messages):
        return
    if _PROBE in _render(tokenizer, messages, chat_template=TEXT_AS_PARTS + own):
        tokenizer.chat_template = TEXT_AS_PARTS + own


def showing_pictures(tokenizer: Any, processors_own: Any, token: str) -> str | None:
    """Choose the template that writes `token` for an image part: the processor's, or else the tokenizer's."""
    picture = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]}]
    for template in (processors_own, tokenizer.chat_template):
        if isinstance(template, str) and token in _render(tokenizer, picture, chat_template=template):
            plain = _render(tokenizer, [{"role": "user", "content": _PROBE}], chat_template=template)
            return template if _PROBE in plain else TEXT_AS_PARTS + template
    return None


class _Markers:
    """Lists the added tokens, such as <|im_end|>, that a template writes after the probe's text."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, {**options, "add_generation_prompt": False}
        added = tokenizer.added_tokens_decoder.items()
        self.ids = {index for index, token in added if token.content.strip()} - {tokenizer.unk_token_id}

    def count(self, *messages: dict[str, Any]) -> int:
        return _render(self.tokenizer, list(messages), **self.options).count(_PROBE)

    def after(self, *messages: dict[str, Any], probe: int = -1) -> list[int]:
        """Give those between the probe with this index and the next one, or the end."""
        pieces = _render(self.tokenizer, list(messages), **self.options).split(_PROBE)[1:]
        ids = self.tokenizer.encode(pieces[probe], add_special_tokens=False) if pieces else []
        return [index for index in ids if index in self.ids]


def turn_end_tokens(tokenizer: Any, options: Mapping[str, Any]) -> frozenset[int]:
    """Find the tokens with which the template ends an answer, and a turn that calls a tool."""
    if not getattr(tokenizer, "chat_template", None):
        return frozenset()
    markers = _Markers(tokenizer, options)
    answer = _end_of_answer(markers)
    return frozenset(answer + _end_of_call(markers, answer))


def _end_of_answer(markers: _Markers) -> list[int]:
    answer = {"role": "assistant", "content": _PROBE}
    # gpt-oss and Inkling close a thought with the token that closes a user's turn, so it must not stop the model.
    thoughtful = answer | dict.fromkeys(THOUGHT_KEYS, _PROBE)
    inside = markers.after(_USER, thoughtful, probe=0) if markers.count(_USER, thoughtful) > 1 else []
    at_end, before_user = (
        [token for token in markers.after(_USER, answer, *more) if token not in inside]
        for more in ([], [_USER])
    )
    # Phi-3 adds <|endoftext|> only after the last turn, and Command writes a closing tag before its end token.
    always = [token for token in at_end if token in before_user]
    after_user = markers.after({"role": "user", "content": _PROBE})
    ends_any_turn = [token for token in always if token in after_user]
    # gpt-oss ends only its last turn with <|return|>. GLM has no end token, and stops at the next role's.
    return ends_any_turn[:1] or always[-1:] or at_end[:1] or before_user[:1]


def _end_of_call(markers: _Markers, known: list[int]) -> list[int]:
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": _PROBE}}}
    one, two = ({"role": "assistant", "content": "", "tool_calls": [call] * n} for n in (1, 2))
    result = {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": "1"}
    at_end = markers.after(_USER, one)
    if set(at_end) & set(known):
        return []
    # A tag such as </tool_call> also stands between two calls, so it must not stop the turn.
    first, last = markers.after(_USER, two, probe=0), markers.after(_USER, two)
    between = first if first != last else []
    own = [token for token in at_end if token not in between]
    return own[-1:] or markers.after(_USER, one, result)[len(at_end) :][:1]
