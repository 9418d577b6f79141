"""This module turns prompts into text and ids with a model's chat template."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from offbeat.chat.adapting import Adapted, Tools, adapted, conversation, shape_of
from offbeat.chat.calls import FORMS
from offbeat.chat.control_tokens import ControlTokens, control_tokens, encode
from offbeat.chat.messages import (
    as_messages,
    outline,
    with_marks,
    with_parts,
    with_pictures_written,
    with_system,
    without_stray_nulls,
)
from offbeat.chat.thinking import TAGS
from offbeat.config import Data
from offbeat.errors import InputError
from offbeat.records import IMAGE_MARK, Message, Problem

# No message can guess it, and a tokenizer will not join its last digit with what follows.
MARKER = f"offbeat{secrets.randbits(64)}"


class ChatTemplate:
    """This is a model's chat template, with the user's system prompt and options."""

    def __init__(self, tokenizer: Any, data: Data) -> None:
        self.tokenizer, self.data = tokenizer, data
        self._own = data.chat_template_kwargs.get("chat_template") or getattr(
            tokenizer, "chat_template", None
        )
        self.has_template = bool(self._own)

    @cached_property
    def adapted(self) -> Adapted:
        return adapted(self.tokenizer, self.data.chat_template_kwargs, self._own)

    @cached_property
    def adapted_for_pictures(self) -> Adapted:
        own = self.tokenizer.processor.template or self._own
        return adapted(self.tokenizer, self.data.chat_template_kwargs, own)

    def encode(self, problems: Sequence[Problem]) -> list[list[int]]:
        """Encodes prompts. A control token in a row stays text, unless the user has rendered the prompts."""
        hidings = [self._turn_markers if self.control_token_in(problem) else None for problem in problems]
        texts = list(map(self.render, problems, hidings))
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        prompts = []
        for problem, hiding, text, ids in zip(problems, hidings, texts, encoded["input_ids"], strict=True):
            prompts.append(self.with_one_start(encode(self.tokenizer, text) if hiding else ids))
            if not prompts[-1]:
                raise InputError(f"{problem.origin}: the prompt has no tokens. Check it, and the tokenizer.")
        return prompts

    def encode_as_text(self, problem: Problem) -> list[int]:
        """Encodes a conversation in which only the template may write its markers, such as that of a result."""
        return self.with_one_start(encode(self.tokenizer, self.render(problem, self.every_marker)))

    def control_token_in(self, problem: Problem) -> str | None:
        """Returns the first control token that a prompt holds and that is to stay text."""
        prompt = str(problem.prompt).replace(IMAGE_MARK, " ") if problem.images else problem.prompt
        parts = (prompt, problem.tools or "", self.data.system_prompt or "")
        found = not self.data.rendered and self._turn_markers.pattern.search(" ".join(map(str, parts)))
        return found[0] if found else None

    def is_raw(self, problem: Problem) -> bool:
        """Says whether the model continues the prompt's text as it is, with no template around it."""
        return isinstance(problem.prompt, str) and (
            self.data.rendered or not (self.has_template or problem.tools)
        )

    def render(self, problem: Problem, hiding: ControlTokens | None = None) -> str:
        """Returns the text of a prompt, which ends where the model begins to write."""
        messages, tools = with_system(as_messages(problem.prompt), self.data.system_prompt), problem.tools
        if self.data.rendered and isinstance(problem.prompt, str):
            messages, hiding = as_messages(problem.prompt), None
        with refusing(problem):
            if processor := self.tokenizer.processor if problem.images else None:
                messages = list(map(with_parts, with_marks(messages, len(problem.images))))
            if hiding:
                messages, tools = self.hidden(messages, hiding), hiding.hidden(tools)
            if processor and (not processor.template or self.is_raw(problem)):
                messages = [with_pictures_written(message, processor.token) for message in messages]
            if self.is_raw(problem):
                text = "\n\n".join(message["content"] for message in messages)
            else:
                begun = messages[-1]["role"] == "assistant"
                text = self.write(problem, messages, tools, not begun, continue_final_message=begun)
            text = processor.expand(text, problem.images) if processor else text
            text.encode()
        return text

    def write(
        self, problem: Problem, messages: list[Message], tools: Tools, then_model: bool, **options: Any
    ) -> str:
        """Renders messages that belong to a problem, and refuses any that the template would drop."""
        template = self.adapted_for_pictures if problem.images else self.adapted
        if (at := template.dropped(shape := shape_of(messages), bool(tools))) is not None:
            role, calls = shape[at]
            what, advice = f"a message with the role {role[:60]!r}", "Remove it, move it or change its role."
            if calls > 1:
                what, advice = f"a turn's {calls} calls but the first", "Give each call a turn of its own."
            raise InputError(
                f"{problem.origin or 'A prompt'}: the model's chat template drops {what}. {advice}"
            )
        messages = [without_stray_nulls(message, tools or ()) for message in messages]
        return template.write(messages, tools, then_model, **options)

    def after_marker(
        self, problem: Problem, past: list[Message], new: list[Message], then_model: bool
    ) -> str:
        """Renders an outline of the past and then the new messages, and returns what follows the last marker."""
        past, tools = outline(past, MARKER, self.adapted.most_calls), problem.tools
        past = with_system(past, self.data.system_prompt)
        if self.adapted.moves_preamble and len(past) > 1:  # it must not be shown again
            past, tools = past[past[0]["role"] == "system" :], [] if tools else None
        return self.write(problem, [*past, *new], tools, then_model).rpartition(MARKER)[2]

    def hidden(self, messages: list[Message], hiding: ControlTokens) -> list[Message]:
        """Hides control tokens in messages. The model's own turns keep their tags of thinking and of calls."""
        return [
            hiding.hidden(one) | {"content": self.outside_turns.hidden(one["content"])}
            if one["role"] == "assistant"
            else hiding.hidden(one)
            for one in messages
        ]

    @cached_property
    def _frames(self) -> str:
        """This is what the template writes around the turns of a plain conversation."""
        turns = (("user", 0), ("assistant", 0), ("user", 0))
        return "".join(self.adapted.probe(conversation(one)) for one in (turns, (("system", 0), *turns)))

    @cached_property
    def _turn_markers(self) -> ControlTokens:
        """These mark turns. Tags such as <think> and <tool_call> are no part of it, since prompts ask for them."""
        return control_tokens(self.tokenizer, self._frames, spared=TAGS)

    @cached_property
    def outside_turns(self) -> ControlTokens:
        """These are the control tokens that the model does not write within a turn."""
        asked = conversation((("user", 0), ("assistant", 2)))
        call = self.adapted.probe(asked, [], False).partition("0x")[2].rpartition("c1x")[0]
        own = " ".join([call, *TAGS, *FORMS, *(closer or "" for closer, _ in FORMS.values())])
        return ControlTokens(
            token
            for token in self._turn_markers.tokens
            if token not in own or (token in self._frames and token not in TAGS)
        )

    @cached_property
    def every_marker(self) -> ControlTokens:
        return control_tokens(
            self.tokenizer, " ".join([str(self.adapted.template), *self._turn_markers.tokens])
        )

    @cached_property
    def adds_start(self) -> bool:
        return self.tokenizer("a")["input_ids"][:1] == [self.tokenizer.bos_token_id]

    def with_one_start(self, ids: list[int]) -> list[int]:
        start = self.tokenizer.bos_token_id
        while ids[:2] == [start, start]:
            ids = ids[1:]
        return [start, *ids] if self.adds_start and ids[:1] != [start] else ids


@contextlib.contextmanager
def refusing(problem: Problem) -> Iterator[None]:
    """Turns whatever a template raises into an error that names the problem."""
    try:
        yield
    except InputError:
        raise
    except UnicodeError:
        raise InputError(f"{problem.origin} holds half of a Unicode character. Fix or remove it.") from None
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(
            f"The model's chat template refuses {problem.origin or 'a prompt'}: {error}. "
            "Check its messages, and data.chat_template_kwargs."
        ) from error
