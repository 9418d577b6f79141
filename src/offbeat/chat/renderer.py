"""Turns messages into the ids that lie between the model's turns, and the model's ids into messages.

The model's own ids are never rendered or encoded again. What follows them is cut out of a made-up conversation,
in which a marker stands for the model's turn.
"""

import dataclasses
import functools
import itertools
import operator
import re
import secrets
from collections.abc import Sequence
from typing import Any

from offbeat.chat.calls import Call, parse_reply
from offbeat.chat.messages import as_messages, call_and_results
from offbeat.chat.template import ChatTemplate
from offbeat.config import Data
from offbeat.errors import InputError
from offbeat.records import Message, Problem
from offbeat.samples import Sample

# No result can guess it, and a tokenizer will not join its last digit with what follows.
_MARKER = f"offbeat{secrets.randbits(64)}"
_TAIL = 16  # tokens before a turn, which show whether the template has opened a thought
# Some templates write the date, and two renderings on either side of midnight must agree.
_FIXED_DATE = "{% macro strftime_now(format) %}2026-01-01{% endmacro %}"


class Renderer:
    """A renderer speaks one model's chat format. `context` is the most tokens that the model can take."""

    def __init__(
        self, tokenizer: Any, data: Data, context: int | None = None, end_tokens: frozenset[int] = frozenset()
    ) -> None:
        self.tokenizer, self.context, self.end_tokens = tokenizer, context, end_tokens
        self._first = ChatTemplate(tokenizer, data)
        # Later turns get no system prompt, which Mistral's template would move to the newest message.
        self.template = ChatTemplate(tokenizer, dataclasses.replace(data, system_prompt=None))

    def text(self, sample: Sample) -> str:
        return self.decode(sample.token_ids)

    def decode(self, token_ids: list[int], special: bool = False) -> str:
        return self.tokenizer.decode(
            token_ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def fits(self, tokens: int) -> bool:
        return self.context is None or tokens <= self.context

    @functools.cached_property
    def _undated(self) -> dict[str, Any]:
        if not self.template.has_template:
            return {}
        return {"chat_template": _FIXED_DATE + self.tokenizer.get_chat_template(tools=[])}

    def opening(self, problem: Problem) -> list[int]:
        return self._first.encode_as_text(dataclasses.replace(problem, prompt=as_messages(problem.prompt)))

    def between(
        self, problem: Problem, last_id: int, messages: list[Message], then_model: bool = True
    ) -> list[int]:
        """Give the ids that close a turn which ended on `last_id`, show the messages, and open the next turn.

        With ChatML, after `<|im_end|>`, they spell "\\n<|im_start|>tool\\n42<|im_end|>\\n<|im_start|>assistant\\n".
        """
        calls = messages[0]["role"] == "tool" and self.template.shows_calls
        problem = self._after_marker(messages, calls)
        text = self.template.render(problem, then_model, **self._undated)
        head = text[: text.rindex(_MARKER) + len(_MARKER) + self._models_share(calls)]
        ids = self.template.encode_as_text(problem, then_model, **self._undated)
        head_ids = self.template.with_one_start(self.tokenizer.encode(head, add_special_tokens=False))
        ids = ids[_shared(head_ids, ids) :]
        return ids[1:] if ids[:1] == [last_id] and last_id in self.end_tokens else ids

    def as_turn(self, problem: Problem, message: Message, following: list[Message]) -> list[int]:
        """Give the ids with which the model would write this message after the problem's prompt, and then stop."""
        tokenizer, history, text = self.tokenizer, as_messages(problem.prompt), message["content"]
        is_raw = not self.template.has_template and isinstance(problem.prompt, str) and not problem.tools
        if not is_raw and history[-1]["role"] != "assistant":
            before = self._first.render(problem)
            after, marked = (
                self._first.render(dataclasses.replace(problem, prompt=[*history, turn]), then_model=False)
                for turn in (message, {"role": "assistant", "content": _MARKER})
            )
            # The template may open a turn with more than it shows of a finished one, such as `<think>`.
            text = after[len(before) if after.startswith(before) else _shared(before, marked) :]
            at, end = max(
                (text.rfind(self.decode([end], special=True)), end) for end in self.end_tokens or [0]
            )
            if at >= 0 and self.end_tokens:
                return [*tokenizer.encode(text[:at], add_special_tokens=False), end]
        opener = self.between(problem, -1, following or as_messages("Hello"))[
            0
        ]  # with GLM, the next role ends a turn
        end = opener if opener in self.end_tokens else tokenizer.eos_token_id
        return tokenizer.encode(text, add_special_tokens=False) + [end] * (end is not None)

    def _after_marker(self, messages: list[Message], calls: bool) -> Problem:
        turn: list[Message] = [{"role": "assistant", "content": _MARKER}]
        if calls:
            count = next((at for at, one in enumerate(messages) if one["role"] != "tool"), len(messages))
            results = [(_plain_name(one.get("name")), one["content"]) for one in messages[:count]]
            turn, messages = call_and_results(_MARKER, results), messages[count:]
            if not self._takes_several_calls:
                del turn[0]["tool_calls"][1:]
        return Problem([*as_messages("Hello"), *turn, *messages])

    @functools.cached_property
    def _takes_several_calls(self) -> bool:
        try:
            self.template.render(Problem([*as_messages("Hello"), *call_and_results("1", [("f", "1")] * 2)]))
        except InputError:  # as with Llama 3's
            return False
        return True

    @functools.cache  # noqa: B019
    def _models_share(self, calls: bool) -> int:
        """Count the characters after the marker that the model would write itself, such as the end of its call."""
        problem = self._after_marker(
            [{"role": "tool" if calls else "user", "content": "offbeat_next"}], calls
        )
        gap = self.template.render(problem).rpartition(_MARKER)[2].partition("offbeat_next")[0]
        ends = [gap.find(self.decode([token], special=True)) for token in self.end_tokens]
        if found := [at for at in ends if at >= 0]:
            return min(found)
        alone = self.template.render(Problem(problem.prompt[:-1]), then_model=False).rpartition(_MARKER)[2]
        return len(gap[: _shared(alone, gap)].rstrip()) if calls else 0

    def read(
        self, context: list[int], sample: Sample, tools: Sequence[dict[str, Any]]
    ) -> tuple[Message, list[Call]]:
        """Give a turn as a message, with every call that it attempts. The message lists only the sound ones."""
        ids = sample.token_ids[:-1] if sample.token_ids[-1] in self.end_tokens else sample.token_ids
        text, opened = self.decode(ids, special=True), self.decode(context[-_TAIL:], special=True)
        reply = parse_reply(text, tools, opened)
        sound = [call for call in reply.calls if call.name is not None and call.closed]
        message: Message = {"role": "assistant", "content": reply.content if sound == reply.calls else text}
        if reply.thinking and sound == reply.calls:
            message["reasoning_content"] = reply.thinking
        if sound:
            functions = [{"name": call.name, "arguments": call.arguments} for call in sound]
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return message, reply.calls


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))


def _plain_name(name: str | None) -> str:
    """Make a name that the model chose safe to stand in a template."""
    return re.sub(r"[^\w.-]", "", name or "")[:64] or "unknown"
