"""This module gives a request the chat template options that it asks for, or says why it cannot have them."""

import dataclasses
import functools
import inspect
import itertools
import json

import jinja2

from offbeat.chat.renderer import Renderer
from offbeat.chat.thinking import THINKING
from offbeat.envs.wire import ChatRequest, Json
from offbeat.errors import InputError

_SWITCHES = {"enable_thinking", "thinking"}


def renderer_for(renderer: Renderer, request: ChatRequest) -> Renderer:
    """Gives a renderer with the request's `reasoning_effort` and `chat_template_kwargs` over the run's options."""
    if not (asked := request.chat_template_kwargs) and not request.reasoning_effort:
        return renderer
    own = renderer.template.data.chat_template_kwargs
    reserved = {"messages", *inspect.signature(renderer.tokenizer.apply_chat_template).parameters}
    if name := min(asked.keys() & reserved, default=None):
        raise InputError(f"chat_template_kwargs may only set a template's own variables. Leave {name} out.")
    source = renderer.template.adapted.source(request.tools)
    options = _effort(source, request.reasoning_effort) | asked
    options = own | {name: value for name, value in options.items() if name in _variables(source)}
    return renderer if options == own else _with_options(renderer, json.dumps(options, default=str))


def _effort(source: str, effort: str | None) -> Json:
    switches, has_levels = _SWITCHES & _variables(source), "reasoning_effort" in _variables(source)
    if effort is None:
        return {}
    if effort != "none" and has_levels:
        return dict.fromkeys(switches, True) | {"reasoning_effort": effort}
    if effort == "none" and (switches or not any(closer in source for closer in THINKING.values())):
        return dict.fromkeys(switches, False)
    if effort == "none" and has_levels and any(quoted in source for quoted in ("'none'", '"none"')):
        return {"reasoning_effort": effort}
    lacking = "no switch for thinking" if effort == "none" else "no levels of effort"
    raise InputError(
        f"The model's chat template has {lacking}, so it cannot obey reasoning_effort={effort[:60]!r}. Leave it out."
    )


@functools.lru_cache(8)
def _variables(source: str) -> set[str]:
    """Lists the names in a template's code, apart from attributes."""
    pairs = itertools.pairwise(jinja2.Environment().lex(source))
    return {name for (*_, before), (_, kind, name) in pairs if kind == "name" and before != "."}


@functools.lru_cache(8)
def _with_options(renderer: Renderer, options: str) -> Renderer:
    data = dataclasses.replace(renderer.template.data, chat_template_kwargs=json.loads(options))
    return Renderer(renderer.tokenizer, data, renderer.context, renderer.end_tokens)
