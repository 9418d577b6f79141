"""This module turns messages into the ids that lie between the model's turns, and the model's ids into messages.

The model's own ids are never rendered or encoded again. What follows them is cut out of an outline of the
conversation, in which a marker stands for each of the model's turns.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from offbeat.chat.adapting import PROBE, conversation
from offbeat.chat.calls import FORMS, Call, Forms, form_of, parse_reply
from offbeat.chat.control_tokens import encode
from offbeat.chat.messages import (
    as_messages,
    leading_results,
    outline,
    tool_call,
    with_parts,
    with_pictures_written,
    without_images,
)
from offbeat.chat.template import MARKER, ChatTemplate, refusing
from offbeat.chat.turn_text import turn_text
from offbeat.config import Data
from offbeat.errors import InputError
from offbeat.records import Message, Problem
from offbeat.samples import Sample

_TAIL = 32  # tokens before a turn, which show whether the template has opened a thought
_CALL = Call("try_it", {"text": "a b", "number": 3, "items": [1, "x"]})
_PROPERTIES = {"text": {"type": "string"}, "number": {"type": "integer"}, "items": {"type": "array"}}
_TOOL = {
    "name": _CALL.name,
    "description": "A tool.",
    "parameters": {
        "type": "object",
        "properties": {k: v | {"description": k} for k, v in _PROPERTIES.items()},
    },
}


class Renderer:
    """A renderer speaks one model's chat format. `context` is the most tokens that the model can take."""

    def __init__(
        self, tokenizer: Any, data: Data, context: int | None = None, end_tokens: frozenset[int] = frozenset()
    ) -> None:
        self.tokenizer, self.context, self.end_tokens = tokenizer, context, end_tokens
        self.template = ChatTemplate(tokenizer, data)
        self.warned: set[str] = set()  # so that a fault of many rows is reported once

    def text(self, sample: Sample) -> str:
        return self.decode(sample.token_ids)

    def decode(self, token_ids: list[int], special: bool = False) -> str:
        return self.tokenizer.decode(
            token_ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def token_texts(self, token_ids: list[int]) -> list[str]:
        """Gives each token's text. A character that takes several tokens goes to the last of them."""
        texts, pending = [], tuple[int, ...]()
        for token in token_ids:
            text = self._within_text(pending := (*pending, token))
            is_whole = not text.endswith("\ufffd") or len(pending) > 8
            texts.append(text * is_whole)
            pending = () if is_whole else pending
        return texts

    @functools.lru_cache(2**17)  # noqa: B019
    def _within_text(self, token_ids: tuple[int, ...]) -> str:
        """Decodes after another token, since SentencePiece drops the space that a text begins with."""
        before = self.tokenizer.encode("a", add_special_tokens=False)
        return self.decode([*before, *token_ids], special=True)[len(self.decode(before, special=True)) :]

    def fits(self, tokens: int) -> bool:
        return self.context is None or tokens <= self.context

    def opening(self, problem: Problem) -> list[int]:
        """Gives the ids of a conversation's start, up to where the model begins to write."""
        if problem.tools:
            self.check_calls()
        return self.template.encode_as_text(dataclasses.replace(problem, prompt=as_messages(problem.prompt)))

    def between(
        self, problem: Problem, last_id: int, messages: list[Message], then_model: bool = True
    ) -> list[int]:
        """Gives the ids that close a turn which ended on `last_id`, show the messages, and open the next turn.

        The problem's prompt is the conversation before that turn. A message may have pictures under `images`.
        With ChatML, after `<|im_end|>`, the ids spell "\\n<|im_start|>tool\\n42<|im_end|>\\n<|im_start|>assistant\\n".
        """
        images = [picture for message in messages for picture in message.get("images", ())]
        problem = dataclasses.replace(problem, images=(*problem.images, *images))
        messages = [with_parts(without_images(one)) if "images" in one else one for one in messages]
        messages = self.template.hidden(messages, self.template.every_marker)
        with refusing(problem):
            text = self._after_turn(problem, messages, then_model)
            if images:
                processor = self.tokenizer.processor
                if text.count(processor.token) != len(images):  # many templates show only the user's pictures
                    messages = [with_pictures_written(one, self._picture) for one in messages]
                    text = self._after_turn(problem, messages, then_model)
                text = processor.expand(text, images)
            share = self._models_share(bool(leading_results(messages)))
            share = self.turn_end(text)[0] if share is None else share
            ids = encode(self.tokenizer, text[share:], after=MARKER + text[:share])
        return ids[1:] if ids[:1] == [last_id] and last_id in self.end_tokens else ids

    def _after_turn(self, problem: Problem, messages: list[Message], then_model: bool) -> str:
        results = leading_results(messages)
        past = [*as_messages(problem.prompt), {"role": "assistant"}, *results]
        return self.template.after_marker(problem, past, messages[len(results) :], then_model)

    def turn_end(self, text: str) -> tuple[int, int | None]:
        """Finds the first token that would stop the model: where it stands in the text, and its id."""
        found = [(at, token) for name, token in self._end_names.items() if (at := text.find(name)) >= 0]
        return min(found, default=(len(text), None))

    @functools.cached_property
    def _end_names(self) -> dict[str, int]:
        return {name: token for token in self.end_tokens if (name := self.decode([token], special=True))}

    @functools.cache  # noqa: B019
    def _models_share(self, calls: bool) -> int | None:
        """Counts the characters after the marker that the model would write. None says: all up to an end token."""
        asked, following = Problem("Hello"), [{"role": "tool" if calls else "user", "content": PROBE}]
        gap = self._after_turn(asked, following, True).partition(PROBE)[0]
        if self.turn_end(gap)[1] is not None:
            return None
        if not calls:
            return 0
        turn = outline([{"role": "assistant"}, *following], MARKER)[:1]
        alone = self.template.after_marker(asked, as_messages("Hello"), turn, False)
        pairs = zip(*(encode(self.tokenizer, text, MARKER) for text in (gap, alone)), strict=False)
        shared = [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        return len(self.decode(shared, special=True).rstrip())

    @functools.cached_property
    def _picture(self) -> str:
        """This is what the template writes for a picture in a user's message."""
        parts = [{"type": "text", "text": MARKER}, {"type": "image"}, {"type": "text", "text": MARKER}]
        pieces = self.template.adapted_for_pictures.probe([{"role": "user", "content": parts}]).split(MARKER)
        token = self.tokenizer.processor.token
        return pieces[1] if len(pieces) == 3 and token in pieces[1] else token

    def read(
        self, context: list[int], sample: Sample, tools: Sequence[dict[str, Any]]
    ) -> tuple[Message, list[Call]]:
        """Gives a turn as a message, with every call that it attempts. The message lists only the sound ones."""
        ids = sample.token_ids[:-1] if sample.token_ids[-1] in self.end_tokens else sample.token_ids
        text, opened = self.decode(ids, special=True), self.decode(context[-_TAIL:], special=True)
        text = text.removesuffix(self._answer_closer)
        reply = parse_reply(text, tools, opened, self._forms)
        sound = [call for call in reply.calls if call.name is not None and call.closed]
        message: Message = {"role": "assistant", "content": reply.content if sound == reply.calls else text}
        if reply.thinking and sound == reply.calls:
            message["reasoning_content"] = reply.thinking
        if sound:
            message["tool_calls"] = [tool_call(call.name, call.arguments, call.id) for call in sound]
        return message, reply.calls

    def check_calls(self, read: Callable[[str, list[dict[str, Any]]], list[Call]] | None = None) -> None:
        """Refuses a model whose calls, as its own template writes them, we would not read, or `read` would not."""
        if not (read(self._trial, [_TOOL]) == [_CALL] if read else self._reads_back(self._forms)):
            raise InputError(
                f"offbeat cannot read this model's tool calls, so none would count. Its chat template writes a "
                f"call of {_CALL.name} with {_CALL.arguments} as {self._trial[:400]!r}. Use another model, or give the "
                "tokenizer a template that writes calls as JSON between two tags."
            )

    @functools.cached_property
    def _trial(self) -> str:
        """This is a call as the template writes it."""
        turn = {"role": "assistant", "content": "", "tool_calls": [tool_call(_CALL.name, _CALL.arguments)]}
        problem = Problem(as_messages("Hello"), origin="a trial call", tools=[_TOOL])
        with refusing(problem):
            text = turn_text(self.template, problem, turn).text
        return text[: self.turn_end(text)[0]].removesuffix(self._answer_closer)

    @functools.cached_property
    def _forms(self) -> Forms:
        """These are the known forms of a call, and the template's own if it is none of them."""
        with contextlib.suppress(InputError):  # `check_calls` raises it, if there are tools
            if not self._reads_back(FORMS):
                return FORMS | form_of(parse_reply(self._trial, known={}).content)
        return FORMS

    def _reads_back(self, forms: Forms) -> bool:
        return parse_reply(self._trial, [_TOOL], known=forms).calls == [_CALL]

    @functools.cached_property
    def after_answer(self) -> str:
        """This is what the template writes after the last answer of a conversation."""
        text = self.template.adapted.probe(conversation((("user", 0), ("assistant", 0))), None, False)
        return text.partition(f"{PROBE}1x")[2]

    @functools.cached_property
    def _answer_closer(self) -> str:
        """This is the part of that before the end token, which the model writes, as Command's <|END_RESPONSE|>."""
        at, end = self.turn_end(self.after_answer)
        return self.after_answer[:at] if end is not None else ""
