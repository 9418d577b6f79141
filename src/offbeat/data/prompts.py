"""This module renders a problem as the model sees it, with its chat template, tools and one start token."""

import json
import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from offbeat.config import Data
from offbeat.data.messages import as_messages, with_system
from offbeat.errors import InputError
from offbeat.records import Message, Problem, Prompt

_BATCH = 1024  # the tokenizer's by-products, such as offsets, are several times the size of the ids
_PROBE = "offbeat_probe"
_TOOL_GUIDE = """You can call these functions, given as JSON schemas:
<tools>
{schemas}
</tools>
Write each call in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


def render_prompt(problem: Problem, tokenizer: Any, data: Data) -> str:
    return _Renderer(tokenizer, data).render(problem)


def encode_prompt(problem: Problem, tokenizer: Any, data: Data) -> list[int]:
    return _Renderer(tokenizer, data).encode([problem])[0]


def encode_prompts(
    problems: Sequence[Problem],
    tokenizer: Any,
    data: Data,
    max_prompt_tokens: int | None,
    what: str,
    why: str = "",
) -> list[Prompt]:
    """Tokenises problems, and drops and reports those over the limit, since a cut prompt is another problem."""
    renderer = _Renderer(tokenizer, data)
    kept, too_long = [], []
    for start in range(0, len(problems), _BATCH):
        batch = problems[start : start + _BATCH]
        for problem, ids in zip(batch, renderer.encode(batch), strict=True):
            if max_prompt_tokens is None or len(ids) <= max_prompt_tokens:
                kept.append(Prompt(problem, ids))
            else:
                too_long.append((problem.origin, len(ids)))
    if too_long:
        origin, length = too_long[0]
        cause = (
            f"longer than the {max_prompt_tokens:,} tokens that the model has room for (first: {origin}, "
            f"with {length:,}). Shorten them, lower rollout.max_tokens, or use a model with a longer context.{why}"
        )
        if not kept:
            raise InputError(f"{what}: every prompt is {cause}")
        counts = f"{len(too_long):,} of {len(problems):,}"
        logging.getLogger("offbeat").warning("%s: %s prompts are left out, being %s", what, counts, cause)
    return kept


class _Renderer:
    """A renderer finds out what a chat template supports by trying it once, and makes up for what it lacks."""

    def __init__(self, tokenizer: Any, data: Data) -> None:
        self.tokenizer, self.data = tokenizer, data
        self.has_template = bool(getattr(tokenizer, "chat_template", None))

    def encode(self, problems: Sequence[Problem]) -> list[list[int]]:
        texts = [self.render(problem) for problem in problems]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        prompts = [self._with_one_start(ids) for ids in encoded["input_ids"]]
        for problem, ids in zip(problems, prompts, strict=True):
            if not ids:
                raise InputError(f"{problem.origin}: the prompt has no tokens. Check it, and the tokenizer.")
        return prompts

    def render(self, problem: Problem) -> str:
        messages = with_system(as_messages(problem.prompt), self.data.system_prompt)
        tools = problem.tools
        if tools and not self._shows_tools:
            messages, tools = _with_tools_described(messages, tools), None
        try:
            if self.has_template:
                folds = messages[0]["role"] == "system" and not self._shows_system
                text = self._apply(_without_system_role(messages) if folds else messages, tools)
            elif isinstance(problem.prompt, str) and not problem.tools:
                text = "\n\n".join(message["content"] for message in messages)
            else:
                text = _as_dialogue(messages)
            text.encode()
        except UnicodeError:
            raise InputError(
                f"{problem.origin} holds half of a Unicode character. Fix or remove it."
            ) from None
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"The model's chat template refuses {problem.origin or 'a prompt'}: {error}. "
                "Check its messages, and data.chat_template_kwargs."
            ) from error
        return text

    def _apply(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
        begun = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not begun, "continue_final_message": begun}
        wrapped = [{"type": "function", "function": schema} for schema in tools] if tools else None
        settings = options | {"tools": wrapped} | self.data.chat_template_kwargs | {"tokenize": False}
        return self.tokenizer.apply_chat_template(messages, **settings)

    def _shows_probe(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> bool:
        try:
            return self.has_template and _PROBE in self._apply(messages, tools)
        except Exception:  # refusing is one way of not showing it
            return False

    @cached_property
    def _shows_system(self) -> bool:
        return self._shows_probe(with_system(as_messages("Hello"), _PROBE), None)

    @cached_property
    def _shows_tools(self) -> bool:
        schema = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        return self._shows_probe(as_messages("Hello"), [schema])

    @cached_property
    def _adds_start(self) -> bool:
        start = [self.tokenizer.bos_token_id]
        return self.tokenizer("a")["input_ids"][:1] == start

    def _with_one_start(self, ids: list[int]) -> list[int]:
        start = self.tokenizer.bos_token_id
        while ids[:2] == [start, start]:
            ids = ids[1:]
        return [start, *ids] if self._adds_start and ids[:1] != [start] else ids


def _with_tools_described(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    guide = _TOOL_GUIDE.format(
        schemas="\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
    )
    first, *rest = messages
    if first["role"] != "system":
        return with_system(messages, guide)
    return [first | {"content": f"{first['content']}\n\n{guide}"}, *rest]


def _without_system_role(messages: list[Message]) -> list[Message]:
    system, *rest = messages
    if not rest or rest[0]["role"] != "user":
        return [system | {"role": "user"}, *rest]
    return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def _as_dialogue(messages: list[Message]) -> str:
    """Writes messages out for a base model. No space follows the last colon, since a word's token has its own."""
    turns = [
        message["content"]
        if message["role"] == "system"
        else f"{message['role'].title()}: {message['content']}"
        for message in messages
    ]
    return "\n\n".join(turns if messages[-1]["role"] == "assistant" else [*turns, "Assistant:"])
