"""This module gives a saved model a chat template that writes what was trained, where its own does not."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from offbeat.chat.adapting import conversation
from offbeat.chat.messages import as_messages, with_system
from offbeat.chat.prelude import SYSTEM_AS_USER
from offbeat.chat.probing import accept_plain_text
from offbeat.chat.template import ChatTemplate
from offbeat.config import Config, Data
from offbeat.records import Problem


def needs_adapted_template(tokenizer: Any, config: Config, problems: Iterable[Problem]) -> bool:
    """Says whether a run's conversations hold anything that the model's own template would write otherwise."""
    template = ChatTemplate(tokenizer, config.data)
    if not template.has_template:
        return config.has_turns or not all(map(template.is_raw, problems))
    if not (prelude := template.adapted.prelude):
        return False
    roles = {"tool", "system"} if SYSTEM_AS_USER in prelude else {"tool"}
    return bool(config.tools or config.environment or config.agent) or any(
        problem.tools or message["role"] in roles or "tool_calls" in message
        for problem in problems
        for message in with_system(as_messages(problem.prompt), config.data.system_prompt)
    )


def save_adapted_template(tokenizer: Any, data: Data, folder: Path) -> None:
    """Replaces the template in a model's folder, from which the tokenizer was loaded, and its processor's too."""
    processors = folder / "chat_template.json"
    if processors.is_file():
        own, settings = tokenizer.chat_template, json.loads(processors.read_bytes())
        tokenizer.chat_template = settings["chat_template"]
        accept_plain_text(tokenizer)
        processors.write_text(json.dumps(settings | {"chat_template": _adapted(tokenizer, data)}, indent=2))
        tokenizer.chat_template = own
    tokenizer.chat_template = _adapted(tokenizer, data)
    tokenizer.save_pretrained(folder, save_jinja_files=not processors.is_file())


def _adapted(tokenizer: Any, data: Data) -> Any:
    template = ChatTemplate(tokenizer, data)
    text, start = template.adapted.template, template.adapted.probe(conversation((("user", 0),)))
    lacks_start = template.adds_start and not start.startswith(tokenizer.bos_token)
    return "{{- bos_token -}}" + text if lacks_start and isinstance(text, str) else text
