"""This module applies a model's chat template, and makes up for what the template cannot show."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from offbeat.chat.control_tokens import ControlTokens, control_tokens
from offbeat.chat.messages import as_messages, call_and_results, with_marks, with_parts, with_system
from offbeat.chat.thinking import TAGS
from offbeat.config import Data
from offbeat.errors import InputError
from offbeat.records import IMAGE_MARK, Message, Problem

_PROBE = "offbeat_probe"
_TOOL_GUIDE = """You can call these functions, given as JSON schemas:
<tools>
{schemas}
</tools>
Write each call in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


class ChatTemplate:
    """This finds out what a chat template supports by trying it once, and makes up for what it lacks."""

    def __init__(self, tokenizer: Any, data: Data) -> None:
        self.tokenizer, self.data = tokenizer, data
        self.has_template = bool(getattr(tokenizer, "chat_template", None))

    def encode(self, problems: Sequence[Problem]) -> list[list[int]]:
        """Encodes prompts. A control token in a row stays text, unless the user has rendered the prompts."""
        texts = [self.render(problem) for problem in problems]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        prompts = [self.with_one_start(ids) for ids in encoded["input_ids"]]
        for at, problem in enumerate(problems):
            if self.control_token_in(problem):
                prompts[at] = self._encode_hiding(self._control, problem)
            if not prompts[at]:
                raise InputError(f"{problem.origin}: the prompt has no tokens. Check it, and the tokenizer.")
        return prompts

    def encode_as_text(self, problem: Problem, then_model: bool = True, **variables: Any) -> list[int]:
        """Encodes a conversation in which only the template may write control tokens, such as a turn's end."""
        return self._encode_hiding(self._every_marker, problem, then_model, **variables)

    def control_token_in(self, problem: Problem) -> str | None:
        """Returns the first control token that a prompt holds and that is to stay text."""
        prompt = str(problem.prompt).replace(IMAGE_MARK, " ") if problem.images else problem.prompt
        parts = (prompt, problem.tools or "", self.data.system_prompt or "")
        found = not self.data.rendered and self._control.pattern.search(" ".join(map(str, parts)))
        return found[0] if found else None

    def _encode_hiding(
        self, control: ControlTokens, problem: Problem, then_model: bool = True, **variables: Any
    ) -> list[int]:
        return self.with_one_start(control.encode(self.render(problem, then_model, control, **variables)))

    @cached_property
    def _control(self) -> ControlTokens:
        """These mark turns. Tags such as <think> and <tool_call> are no part of it, since prompts ask for them."""
        turns = [*as_messages("Hello"), {"role": "assistant", "content": "Hello"}, *as_messages("Hello")]
        written = self._probe(turns, None) + self._probe(with_system(turns, "Hello"), None)
        return control_tokens(self.tokenizer, written, spared=TAGS)

    @cached_property
    def _every_marker(self) -> ControlTokens:
        written = str(getattr(self.tokenizer, "chat_template", ""))
        return control_tokens(self.tokenizer, " ".join([written, *self._control.tokens]))

    def render(
        self, problem: Problem, then_model: bool = True, hiding: ControlTokens | None = None, **variables: Any
    ) -> str:
        """Returns the text of a conversation. With `then_model`, it ends where the model begins to write."""
        try:
            messages, tools = self._adapted(problem)
            if processor := self.tokenizer.processor if problem.images else None:
                messages = list(map(with_parts, with_marks(messages, len(problem.images))))
            if hiding:
                messages, tools = hiding.hidden([messages, tools])
            if processor and not processor.template:
                messages = [_with_pictures_written(message, processor.token) for message in messages]
            if self.data.rendered and isinstance(problem.prompt, str):
                text = problem.prompt.replace(IMAGE_MARK, processor.token) if processor else problem.prompt
            elif processor and processor.template:
                text = self._apply(messages, tools, then_model, chat_template=processor.template, **variables)
            elif self.has_template:
                text = self._apply(messages, tools, then_model, **variables)
            elif isinstance(problem.prompt, str) and not problem.tools:
                text = "\n\n".join(message["content"] for message in messages)
            else:
                text = _as_dialogue(messages, then_model)
            text = processor.expand(text, problem.images) if processor else text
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

    def _adapted(self, problem: Problem) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """Writes into the messages' text whatever the template would drop or refuse."""
        messages, tools = with_system(as_messages(problem.prompt), self.data.system_prompt), problem.tools
        if tools and not self._shows_tools:
            messages, tools = _with_tools_described(messages, tools), None
        if any(message.get("tool_calls") for message in messages) and not self.shows_calls:
            messages = [_with_calls_written(message) for message in messages]
        if any(message["role"] == "tool" for message in messages) and not self._shows_results:
            messages = _without_tool_role(messages)
        if self.has_template and messages[0]["role"] == "system" and not self._shows_system:
            messages = _without_system_role(messages)
        return messages, tools

    def _apply(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        then_model: bool = True,
        **more: Any,
    ) -> Any:
        begun = messages[-1]["role"] == "assistant"
        options = {
            "add_generation_prompt": then_model and not begun,
            "continue_final_message": then_model and begun,
        }
        wrapped = [{"type": "function", "function": schema} for schema in tools] if tools else None
        settings = options | {"tools": wrapped} | self.data.chat_template_kwargs | {"tokenize": False} | more
        return self.tokenizer.apply_chat_template(messages, **settings)

    def _shows_probe(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> bool:
        return _PROBE in self._probe(messages, tools)

    def _probe(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
        try:
            return self._apply(messages, tools) if self.has_template else ""
        except Exception:  # refusing is one way of not showing it
            return ""

    @cached_property
    def _shows_system(self) -> bool:
        return self._shows_probe(with_system(as_messages("Hello"), _PROBE), None)

    @cached_property
    def _shows_tools(self) -> bool:
        schema = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        return self._shows_probe(as_messages("Hello"), [schema])

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows_probe([*as_messages("Hello"), *call_and_results(_PROBE, [("f", "1")])], None)

    @cached_property
    def _shows_results(self) -> bool:
        call, result = call_and_results("1", [("f", _PROBE)])
        call = call if self.shows_calls else _with_calls_written(call)
        return not self.has_template or self._shows_probe([*as_messages("Hello"), call, result], None)

    @cached_property
    def _adds_start(self) -> bool:
        start = [self.tokenizer.bos_token_id]
        return self.tokenizer("a")["input_ids"][:1] == start

    def with_one_start(self, ids: list[int]) -> list[int]:
        start = self.tokenizer.bos_token_id
        while ids[:2] == [start, start]:
            ids = ids[1:]
        return [start, *ids] if self._adds_start and ids[:1] != [start] else ids


def _with_pictures_written(message: Message, token: str) -> Message:
    """Turns a message's parts back into text, for a model whose template cannot show a picture."""
    if isinstance(content := message["content"], str):
        return message
    return message | {"content": "".join(part.get("text", token) for part in content)}


def _with_tools_described(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    guide = _TOOL_GUIDE.format(
        schemas="\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
    )
    first, *rest = messages
    if first["role"] != "system":
        return with_system(messages, guide)
    return [first | {"content": f"{first['content']}\n\n{guide}"}, *rest]


def _with_calls_written(message: Message) -> Message:
    """Moves a turn's calls into its text, in the form that the guide asks for."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    blocks = [
        f"<tool_call>\n{json.dumps(call, ensure_ascii=False, default=str)}\n</tool_call>" for call in calls
    ]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *blocks]))}


def _without_tool_role(messages: list[Message]) -> list[Message]:
    """Gives results as the user's text. Neighbours are joined, since such templates want the roles to alternate."""
    joined: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if joined and joined[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{joined.pop()['content']}\n{message['content']}"}
        joined.append(message)
    return joined


def _without_system_role(messages: list[Message]) -> list[Message]:
    system, *rest = messages
    if not rest or rest[0]["role"] != "user":
        return [system | {"role": "user"}, *rest]
    return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def _as_dialogue(messages: list[Message], then_model: bool) -> str:
    """Writes messages out for a base model. No space follows the last colon, since a word's token has its own."""
    turns = [
        message["content"]
        if message["role"] == "system"
        else f"{message['role'].title()}: {message['content']}"
        for message in messages
    ]
    return "\n\n".join(
        turns if messages[-1]["role"] == "assistant" or not then_model else [*turns, "Assistant:"]
    )
