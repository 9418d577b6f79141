"""This module writes the grammar of a turn that must be JSON or a call, in the form that the model's template has.

A thinking model thinks freely first. The grammar is in llguidance's dialect of Lark.
"""

import functools
import json
import re
from typing import NamedTuple

from offbeat.chat.adapting import PROBE, TOOL
from offbeat.chat.calls import FORMS
from offbeat.chat.messages import as_messages, tool_call
from offbeat.chat.renderer import Renderer
from offbeat.chat.template import refusing
from offbeat.chat.thinking import THINKING, opened_by
from offbeat.chat.turn_text import turn_text
from offbeat.envs.wire import ChatRequest, Json
from offbeat.errors import InputError
from offbeat.models.grammars import Matcher, special_tokens
from offbeat.records import Message, Problem

_NAME = str(TOOL["name"])
# Where a turn is several messages, what ends the thinking opens the answer, and so is part of the answer's form.
_THOUGHTS = {a: b for a, b in THINKING.items() if not b.endswith(("<|message|>", "<|content_text|>"))}
_EMPTY_THOUGHT = re.compile(
    "|".join(rf"\A\s*(?:{re.escape(a)})?\s*{re.escape(b)}" for a, b in _THOUGHTS.items())
)
# With free white space, a weak model can fill its whole turn with it.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}


class _CallForm(NamedTuple):
    """These are the texts around the arguments of a turn's calls. `_NAME` stands for a tool's name."""

    first: str
    between: str | None  # None if the template writes only one call
    last: str


_COMMON_HEAD, _COMMON_TAIL = f'<tool_call>\n{{"name": "{_NAME}", "arguments": ', "}\n</tool_call>"


def _written(renderer: Renderer, turn: Message) -> str:
    problem = Problem(
        as_messages("Hello"), origin="a trial turn", tools=[TOOL] if "tool_calls" in turn else None
    )
    with refusing(problem):
        text = turn_text(renderer.template, problem, {"role": "assistant"} | turn).text
    return _EMPTY_THOUGHT.sub("", text[: renderer.turn_end(text)[0]]).strip()


@functools.lru_cache(16)
def _around_answer(renderer: Renderer) -> tuple[str, str]:
    return _written(renderer, {"content": PROBE}).partition(PROBE)[::2]


@functools.lru_cache(16)
def _trial_calls(renderer: Renderer) -> str:
    calls = [tool_call(_NAME, {"a": PROBE})] * (renderer.template.adapted.most_calls or 2)
    return _written(renderer, {"content": "", "tool_calls": calls})


def _call_form(renderer: Renderer) -> _CallForm:
    """Gives the template's own form if its arguments are JSON, and otherwise the commonest, which is always read."""
    *heads, last = re.split(rf'\{{\s*"a":\s*"{PROBE}"\s*\}}', _trial_calls(renderer))
    if heads and all(_NAME in head for head in heads) and _NAME not in last:
        return _CallForm(heads[0], heads[1] if heads[1:] else None, last)
    return _CallForm(_COMMON_HEAD, f"{_COMMON_TAIL}\n{_COMMON_HEAD}", _COMMON_TAIL)


def call_closers(renderer: Renderer) -> tuple[str, ...]:
    """Gives the text that ends one of the model's calls, if there is one."""
    text = _trial_calls(renderer)
    closer = FORMS[min(found, key=text.find)][0] if (found := [one for one in FORMS if one in text]) else None
    return (closer,) if closer else ()


class Constraint:
    """This is the grammar of one request's turn, which follows the ids `before`."""

    def __init__(self, renderer: Renderer, request: ChatRequest, before: list[int]) -> None:
        if request.messages[-1]["role"] == "assistant":
            raise InputError(
                "A turn that the request has begun cannot be constrained. Remove the last message."
            )
        self.renderer, self._special = renderer, special_tokens(renderer)
        ending, source = (
            renderer.decode(before[-32:], special=True).rstrip(),
            renderer.template.adapted.source(),
        )
        known = (tag for tag, closer in _THOUGHTS.items() if closer in source and not ending.endswith(closer))
        self._is_open, self._opener = bool(opened := opened_by(ending)), opened or next(known, "")
        rules = self._calls(request.forced or request.tools, request.parallel) if request.tools else {}
        if not request.forced and request.schema is not None:
            head, tail = map(self._literal, _around_answer(renderer))
            rules["answer"] = f"{head} {_json(request.schema)} {tail}"
        rules["start"] = (
            f"{self._thought(rules)} /[ \\n]{{1,2}}/? ({' | '.join(sorted(rules.keys() & {'calls', 'answer'}))})"
        )
        self.grammar = "\n".join(f"{name}: {body}" for name, body in rules.items())
        Matcher(renderer, self.grammar)  # so that the request is refused, and the engine never fails

    def is_met_by(self, token_ids: list[int]) -> bool:
        return Matcher(self.renderer, self.grammar).is_complete(token_ids)

    def answer(self, token_ids: list[int]) -> Message:
        """Reads a turn that has no call. Its content is the JSON alone."""
        ids = [token for token in token_ids if token not in self.renderer.end_tokens]
        text, thought = self.renderer.decode(ids, special=True), ""
        if self._is_open or (self._opener and text.startswith(self._opener)):
            thought, closed, text = text.removeprefix(self._opener).rpartition(THINKING[self._opener])
            thought, text = (thought.strip(), text) if closed else (text.strip(), "")
        head, tail = _around_answer(self.renderer)
        message = {"role": "assistant", "content": text.strip().removeprefix(head).removesuffix(tail)}
        return message | ({"reasoning_content": thought} if thought else {})

    def _thought(self, rules: dict[str, str]) -> str:
        if not self._opener:
            return ""
        if (closer := THINKING[self._opener]) in self._special:
            rules["thought"] = f"/(?s:.*)/ {self._literal(closer)}"
        else:
            rules["thought[lazy]"] = f"/(?s:.*)/ {json.dumps(closer)}"
        return "thought" if self._is_open else f"({self._literal(self._opener)} thought)?"

    def _calls(self, tools: list[Json], parallel: bool) -> dict[str, str]:
        form = _call_form(self.renderer)

        def any_call(head: str) -> str:
            heads = [self._literal(head.replace(_NAME, tool["name"])) for tool in tools]
            return f"({' | '.join(f'{text} arguments_{index}' for index, text in enumerate(heads))})"

        more = f"{any_call(form.between)}*" if parallel and form.between else ""
        rules = {f"arguments_{index}": _json(_parameters(tool)) for index, tool in enumerate(tools)}
        return rules | {"calls": f"{any_call(form.first)} {more} {self._literal(form.last)}"}

    def _literal(self, text: str) -> str:
        """Writes a text for a grammar, in which a special token goes by its id."""
        names = sorted((name for name in self._special if name in text), key=len, reverse=True)
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text])
        return " ".join(f"<[{self._special[x]}]>" if x in self._special else json.dumps(x) for x in pieces)


def _parameters(tool: Json) -> Json:
    """Gives the schema of a tool's arguments. Unless it says otherwise, it has none but those that it lists."""
    schema = tool.get("parameters") or {"properties": {}}
    if not isinstance(schema, dict):
        raise InputError(f"The parameters of the tool {tool['name'][:60]!r} are not a JSON schema.")
    return {"type": "object"} | ({"additionalProperties": False} if "properties" in schema else {}) | schema


def _json(schema: Json) -> str:
    return f"%json {json.dumps(schema | _SPACING)}"
