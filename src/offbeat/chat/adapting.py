"""This module asks a chat template what it can show, by rendering short conversations, and adds what it lacks."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from offbeat.chat import prelude
from offbeat.chat.messages import THOUGHT_KEYS, IdStyle, paired, thought_of, tool_call
from offbeat.records import Message

Tools = list[dict[str, Any]] | None
Shape = tuple[tuple[str, int], ...]  # each message's role, and how many calls it makes

PROBE = "offbeat_probe"
TOOL = {
    "name": f"{PROBE}_tool",
    "description": f"{PROBE}_description",
    "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "A text."}}},
}
_USER, _SYSTEM, _ANSWER, _CALL, _RESULT = (
    ("user", 0),
    ("system", 0),
    ("assistant", 0),
    ("assistant", 1),
    ("tool", 0),
)


def _as_given(given: str | None, name: str, number: int) -> str | None:
    return given


def _any_id(given: str | None, name: str, number: int) -> str:
    return given or f"{number:09d}"


def _nine_characters(given: str | None, name: str, number: int) -> str:
    return given if given and re.fullmatch("[A-Za-z0-9]{9}", given) else f"{number:09d}"


def _holding_the_name(given: str | None, name: str, number: int) -> str:
    return given if given and given.startswith(f"functions.{name}:") else f"functions.{name}:{number}"


class Adapted:
    """This is a chat template with the prelude that lets it show system messages, tools, calls and results."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], own: Any) -> None:
        """`own` is the template as published: its text, or texts by name."""
        self.tokenizer, self.options, self.own = tokenizer, options, own or prelude.DIALOGUE
        self.prelude = (
            ""  # each piece goes in front, so that what it writes passes through those found before
        )
        self.id_style: IdStyle = _any_id
        self.dropped = functools.lru_cache(1024)(self._dropped)
        if not self._shows((_SYSTEM, _USER)):
            self.prelude = prelude.SYSTEM_AS_USER
        self._adapt_to_calls()
        if not self._shows((_USER, _CALL, _RESULT, _ANSWER, _USER)):
            self.prelude = prelude.RESULTS_AS_USER + self.prelude
        if self._shows((_USER, _CALL, _RESULT)) and not self._shows((_SYSTEM, _USER, _CALL, _RESULT)):
            self.prelude = prelude.SYSTEM_KEPT + self.prelude
        if f"{PROBE}_tool" not in self.probe(conversation((_USER,)), [TOOL]):
            self.prelude = prelude.tools_described(self._example()) + self.prelude
        self.most_calls = None if self._shows((_USER, ("assistant", 2), _RESULT, _RESULT)) else 1
        # Mistral's older templates write the system message and the tools beside the newest user message.
        text = self.probe(conversation((_SYSTEM, _USER, _ANSWER, _USER)), [TOOL]).partition(f"{PROBE}2x")[2]
        self.moves_preamble = f"{PROBE}0x" in text or f"{PROBE}_description" in text

    def _adapt_to_calls(self) -> None:
        """Finds the ids and the kind of arguments with which the template writes a call, or else writes it as text."""
        before, styles = self.prelude, (_as_given, _any_id, _nine_characters, _holding_the_name)
        for piece in ("", prelude.ARGUMENTS_AS_TEXT):
            self.prelude = piece + before
            for self.id_style in styles:
                texts = [self.probe(conversation((_USER, _CALL), one), [], False) for one in (None, "call_1")]
                shown = all(
                    f"{PROBE}_tool" in text and f"{PROBE}1c0x" in text and "{'a': " not in text
                    for text in texts
                )
                # A template that does not write ids may still pair by them, so it is always given some.
                if shown and (self.id_style is not _as_given or "call_1" in texts[1]):
                    return
        self.prelude, self.id_style = prelude.CALLS_AS_TEXT + before, _any_id

    def _example(self) -> str:
        """Returns a call in the template's own form, or in the commonest if it has none."""
        if prelude.CALLS_AS_TEXT in self.prelude:
            return prelude.HERMES_CALL
        call = tool_call("function_name", {"argument_name": "its value"})
        asked = conversation((_USER,))
        opened = self.probe(asked)
        written = self.probe(
            [*asked, {"role": "assistant", "content": "", "tool_calls": [call]}], None, False
        )
        head, _, ending = self.probe(conversation((_USER, _ANSWER)), None, False).partition(f"{PROBE}1x")
        start = next((one for one in (head, opened) if written.startswith(one)), None)
        return (
            prelude.HERMES_CALL if start is None else written.removeprefix(start).removesuffix(ending).strip()
        )

    @property
    def template(self) -> Any:
        """This is the template with its prelude, as a tokenizer holds one."""
        if isinstance(self.own, str):
            return self.prelude + self.own
        return {name: self.prelude + text for name, text in self.own.items()}

    def source(self, tools: Tools = None) -> str:
        if isinstance(template := self.template, str):
            return template
        return template["tool_use" if tools is not None and "tool_use" in template else "default"]

    def write(self, messages: list[Message], tools: Tools, then_model: bool = True, **options: Any) -> str:
        """Renders a conversation. With `then_model`, the text ends where the model begins a new turn."""
        messages = [
            one | dict.fromkeys(THOUGHT_KEYS, thought) if (thought := thought_of(one)) else one
            for one in paired(messages, self.id_style)
        ]
        wrapped = [{"type": "function", "function": schema} for schema in tools] if tools else None
        settings = {"add_generation_prompt": then_model, "tools": wrapped, **options, **self.options}
        fixed = {"chat_template": self.source(tools), "tokenize": False}
        return self.tokenizer.apply_chat_template(messages, **settings | fixed)

    def probe(self, messages: list[Message], tools: Tools = None, then_model: bool = True) -> str:
        try:
            return self.write(messages, tools, then_model)
        except Exception:  # a template is a program, and refusing is one way of not showing something
            return ""

    def _shows(self, shape: Shape) -> bool:
        tools: Tools = [] if _CALL in shape or _RESULT in shape else None
        text = self.probe(conversation(shape), tools, shape[-1][0] != "assistant")
        return all(mark in text for _, mark in _marks(shape))

    def _dropped(self, shape: Shape, has_tools: bool) -> int | None:
        """Returns the position of the first message that would vanish from a conversation of this shape."""
        role, calls = shape[-1]
        whole = (*shape, *([_RESULT] * calls or [_USER])) if role == "assistant" else shape
        text = self.probe(conversation(whole), [TOOL] if has_tools else None)
        return next((at for at, mark in _marks(shape) if mark not in text), None) if text else None


def adapted(tokenizer: Any, options: Mapping[str, Any], own: Any) -> Adapted:
    """Adapts a template once for each tokenizer, since the questions take some thirty renderings."""
    return _adapted(tokenizer, json.dumps([options, own], default=str))


@functools.lru_cache(8)
def _adapted(tokenizer: Any, settings: str) -> Adapted:
    return Adapted(tokenizer, *json.loads(settings))


def shape_of(messages: list[Message]) -> Shape:
    return tuple((message["role"], len(message.get("tool_calls") or ())) for message in messages)


def conversation(shape: Shape, call_id: str | None = None) -> list[Message]:
    """Makes up a conversation in which each message, or each of its calls, holds a mark of its own."""
    return [
        {
            "role": role,
            "content": "",
            "tool_calls": [
                tool_call(TOOL["name"], {"a": f"{PROBE}{at}c{n}x"}, call_id) for n in range(calls)
            ],
        }
        if calls
        else {"role": role, "content": f"{PROBE}{at}x"}
        for at, (role, calls) in enumerate(shape)
    ]


def _marks(shape: Shape) -> Iterable[tuple[int, str]]:
    for at, (_, calls) in enumerate(shape):
        for mark in [f"{PROBE}{at}c{n}x" for n in range(calls)] or [f"{PROBE}{at}x"]:
            yield at, mark
