"""This module splits a model's turn into its thinking, its tool calls and the rest.

Tools and the `tool_call` reward share it. It takes linear time, never raises, and never runs what it reads.
To add a family whose calls `form_of` cannot work out, write its reader in `call_forms.py` and a row in `FORMS`.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from offbeat.chat import call_forms as forms
from offbeat.chat.call_forms import Call, Schemas
from offbeat.chat.literals import UNREADABLE, json_end
from offbeat.chat.thinking import TAGS, THINKING, opened_by

Forms = dict[str, tuple[str | None, Callable[[str, Schemas], list[Call]]]]
# Each marker that opens a call has its closer and its reader. Without a closer, a call ends with its JSON.
FORMS: Forms = {
    "<tool_call>": ("</tool_call>", forms.tagged_calls),
    "<function=": ("</function>", forms.function_calls),
    '<function name="': ("</function>", forms.minicpm_calls),
    "<|python_tag|>": (None, forms.literal_calls),
    "<|tool_call>": ("<tool_call|>", forms.gemma_calls),
    "[TOOL_CALLS]": (None, forms.mistral_calls),
    "<|tool_call_start|>": ("<|tool_call_end|>", forms.literal_calls),
    "<｜tool▁call▁begin｜>": ("<｜tool▁call▁end｜>", forms.deepseek_calls),
    '<｜DSML｜invoke name="': ("</｜DSML｜invoke>", forms.invoke_calls),
    '<｜DSML｜ invoke name="': ("</｜DSML｜ invoke>", forms.invoke_calls),
    '<atem:invoke name="': ("</atem:invoke>", forms.invoke_calls),
    '<invoke name="': ("</invoke>", forms.invoke_calls),
    "<function_calls>": ("</function_calls>", forms.olmo_calls),
    "<|tool_call_begin|>": ("<|tool_call_end|>", forms.kimi_calls),
}
STOP_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "</s>", "<|eot_id|>", "<|eom_id|>", "<|call|>", "<|return|>"),
    *(
        "<|tool_response>",
        "<turn|>",
        "<|observation|>",
        "<|user|>",
        "<|content_model_end_sampling|>",
        "<｜end▁of▁sentence｜>",
    ),
)

_TAG = r"<[^<>]++>|\[/?[A-Z_]++\]"
_LEADING_THOUGHT = re.compile(
    "|".join(rf"\s*+{re.escape(opener)}(.*?){re.escape(closer)}" for opener, closer in THINKING.items()),
    re.DOTALL,
)
_JSON_BODY = re.compile(r'\s*+[\[{](?:[^"<\\]++|"(?:[^"\\\n]|\\.)*+")*+')
_BARE_CALL = re.compile(
    r'(?:\[\s*+)?\{\s*+(?:"type"\s*+:\s*+"function"\s*+,\s*+)?"name"\s*+:\s*+"[^"]*+"\s*+,\s*+"(?:parameters|arguments)"'
)
_CALL_KEYS = {"name", "parameters", "arguments", "type", "id"}
_SEPARATOR = re.compile(r"[\s;,]*+")
_HARMONY = re.compile(
    r"\s*+(?:<\|start\|>assistant|to=functions\.|(?:to=[^\s<]++\s*+)?<\|(?:channel|message)\|>)"
)
_HARMONY_BREAK = re.compile(r"<\|(?:start|end|call|return|eom|eot)\|>")
_INKLING = re.compile(r"\s*+(?:<\|message_model\|>)?[\w.-]*+<\|content_(thinking|text|invoke_tool_json)\|>")
_HARMONY_OPENED = re.compile(r"<\|channel\|>\w++<\|message\|>\Z")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]*)")


@dataclass(frozen=True)
class Reply:
    """A reply is one turn of the model. Its content is the text outside its thinking and its calls."""

    content: str
    thinking: str = ""
    calls: list[Call] = field(default_factory=list)


def parse_reply(
    text: str, tools: Sequence[Mapping[str, Any]] | None = None, opened: str = "", known: Forms = FORMS
) -> Reply:
    """Reads one turn, decoded with its special tokens.

    `tools` are JSON schemas, which type the values that a form writes as bare text. `opened` is the end of the
    context, in which the chat template may have opened the thinking.
    """
    schemas = {str(tool.get("name")): parameters_of(tool) for tool in tools or []}
    text = _open_marker(opened) + _without_stop_token(text)
    # Calls without markers are looked for first, since their strings may hold any tag.
    thought = _LEADING_THOUGHT.match(text)
    if calls := _bare_calls(text[thought.end() if thought else 0 :].strip(), schemas):
        return Reply("", _joined(list(filter(None, thought.groups()))) if thought else "", calls)
    if _HARMONY.match(text):
        reply = _harmony_reply(text, schemas)
    else:
        reply = _inkling_reply(text) if _INKLING.match(text) else _marked_reply(text, schemas, known)
    if not reply.calls and reply.content in text and (calls := _bare_calls(reply.content, schemas)):
        return Reply("", reply.thinking, calls)
    return reply


def form_of(written: str) -> Forms:
    """Works out a form from a call as a chat template writes it, such as `<a>{…}</a>`."""
    opener = re.match(rf"{_TAG}|\w++(?=\[)", written.strip())
    closer = re.search(rf"(?:{_TAG})\Z", written.strip())
    return {opener[0]: (closer[0] if closer else None, forms.any_calls)} if opener else {}


def has_markers(text: str) -> bool:
    """Says whether the text holds any family's marker of a call or of thinking."""
    return bool(_markers(*FORMS).search(text) or _HARMONY.match(text) or _INKLING.match(text))


def has_call_marker(text: str) -> bool:
    """Says whether the text holds any family's marker of a call."""
    if _HARMONY.match(text) or _INKLING.match(text):
        return bool(parse_reply(text).calls)
    return any(marker in text for marker in FORMS)


@functools.cache
def _markers(*openers: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, [*openers, *TAGS])))


def parameters_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the schema of each of a tool's parameters, by name."""
    parameters = tool.get("parameters")
    # xLAM's files list the parameters with no "properties" around them.
    properties = parameters.get("properties", parameters) if isinstance(parameters, Mapping) else None
    return properties if isinstance(properties, Mapping) else {}


def _open_marker(context: str) -> str:
    """Returns the channel or the thinking that the context has opened."""
    channel = _HARMONY_OPENED.search(context.rstrip())
    return channel[0] if channel else opened_by(context)


def _without_stop_token(text: str) -> str:
    text = text.rstrip()
    return next((text.removesuffix(token) for token in STOP_TOKENS if text.endswith(token)), text)


def _marked_reply(text: str, schemas: Schemas, known: Forms = FORMS) -> Reply:
    content: list[str] = []
    thinking: list[str] = []
    calls: list[Call] = []
    position = thought_until = 0
    markers, outline = _markers(*known), forms.masked(text)
    while marker := markers.search(text, position):
        content.append(text[position : marker.start()])
        if marker[0] in known:
            found, position = _calls_at(text, outline, marker, schemas, known)
            following = markers.search(text, position)
            if forms.VALUE_TAG.search(text, position, following.start() if following else len(text)):
                found[-1] = forms.unreadable(forms.TAG_IN_VALUE)  # what seemed its end was part of a value
            calls += found
        elif closer := THINKING.get(marker[0]):
            end = _find(text, closer, marker.end())
            thinking.append(text[marker.end() : end])
            position = thought_until = end + len(closer)
        else:  # a closer alone shows that the text before it was thinking
            thinking.append(text[thought_until : marker.start()])
            content, calls = [], []
            position = thought_until = marker.end()
    content.append(text[position:])
    return Reply(forms.WRAPPER.sub("", "".join(content)).strip(), _joined(thinking), calls)


def _calls_at(
    text: str, outline: str, opener: re.Match[str], schemas: Schemas, known: Forms
) -> tuple[list[Call], int]:
    """Returns the calls that a marker opens, and where the text goes on. `outline` is the text with values masked."""
    closer, read = known[opener[0]]
    start = opener.end()
    if closer is None:
        body = text[start : _find(text, opener[0], start)]
        length = _unmarked_length(opener[0], body)
        end = after = start + (length or len(body))
        closed = length is not None or end < len(text)
    else:
        end = _closer_after_json(text, start, closer) or _body_end(outline, opener, closer)
        after = end + len(closer) * text.startswith(closer, end)
        closed = end < len(text)
    calls = read(text[start:end], schemas)
    return calls if closed else _left_open(calls), after


def _unmarked_length(opener: str, body: str) -> int | None:
    """Returns the length of a call that has no closer, or None if it is incomplete."""
    if opener == "[TOOL_CALLS]":
        _, marker, arguments = body.partition("[ARGS]")
        if marker:
            return json_end(body, len(body) - len(arguments))
        return None if "[CALL_ID]" in body else json_end(body)
    complete = body.rstrip().endswith(("}", "]", ")")) and json_end(f"[{body}]") is not None
    return len(body) if complete else None


def _closer_after_json(text: str, start: int, closer: str) -> int | None:
    """Finds the closer that follows valid JSON, whose strings may hold the same tag."""
    body = _JSON_BODY.match(text, start)
    if body is None or not text.startswith(closer, body.end()):
        return None
    try:
        json.loads(body[0])
    except UNREADABLE:
        return None
    return body.end()


def _body_end(text: str, opener: re.Match[str], closer: str) -> int:
    """Finds the closer, or the next call if the model forgot to close this one."""
    limit = _find(text, opener[0], opener.end())
    end = text.find(closer, opener.end(), limit)
    return limit if end < 0 else end


def _harmony_reply(text: str, schemas: Schemas) -> Reply:
    """Reads the messages of gpt-oss and Muse, whose headers name a channel or a recipient."""
    content, thinking, calls = [], [], []
    messages = _HARMONY_BREAK.split(text)
    for index, message in enumerate(messages, 1):
        header, _, body = message.partition("<|message|>")
        recipient = found[1] if (found := _RECIPIENT.search(header)) else None
        if recipient == "self" or (recipient is None and "<|channel|>analysis" in header):
            thinking.append(body)
        elif recipient in (None, "user"):
            content.append(body)
        elif body.lstrip().startswith("<") and (tagged := _marked_reply(body, schemas).calls):
            calls += tagged
        else:
            closed = index < len(messages) or json_end(body) is not None
            calls.append(replace(forms.checked_call(recipient, body), closed=closed))
    return Reply(_joined(content), _joined(thinking), calls)


def _inkling_reply(text: str) -> Reply:
    """Reads Inkling's messages, whose headers say what each holds."""
    bodies: dict[str, list[str]] = {"text": [], "thinking": [], "invoke_tool_json": []}
    for message in text.split("<|end_message|>"):
        if header := _INKLING.match(message):
            bodies[header[1]].append(message[header.end() :])
    calls = [
        replace(call, closed=json_end(body) is not None or text.endswith("<|end_message|>"))
        for body in bodies["invoke_tool_json"]
        for call in forms.literal_calls(body, {})
    ]
    return Reply(_joined(bodies["text"]), _joined(bodies["thinking"]), calls)


def _bare_calls(text: str, schemas: Schemas) -> list[Call]:
    """Reads a turn that is nothing but calls without markers, as Llama 3 writes them."""
    if text.startswith("[") and (calls := forms.python_calls(text)):
        return calls if all(call.name in schemas for call in calls) else []
    calls, position = [], 0
    while position < len(text):
        end = json_end(text, position) if text[position] in "[{" else position
        found = _bare_json_calls(text[position:end])
        if not found:
            return []
        if end is None:
            return calls + _left_open(found)
        calls += found
        position = separator.end() if (separator := _SEPARATOR.match(text, end)) else end
    return calls


def _bare_json_calls(text: str) -> list[Call]:
    try:
        values = forms.listed(json.loads(text))
    except UNREADABLE:
        return forms.literal_calls(text, {}) if _BARE_CALL.match(text) else []
    return list(map(forms.as_call, values)) if all(map(_has_call_shape, values)) else []


def _has_call_shape(value: Any) -> bool:
    if not isinstance(value, dict) or not value.keys() <= _CALL_KEYS:
        return False
    return "name" in value and ("parameters" in value or "arguments" in value)


def _left_open(calls: list[Call]) -> list[Call]:
    return [*calls[:-1], replace(calls[-1], closed=False)]


def _find(text: str, marker: str, start: int) -> int:
    found = text.find(marker, start)
    return len(text) if found < 0 else found


def _joined(parts: list[str]) -> str:
    return "\n".join(filter(None, map(str.strip, parts)))
