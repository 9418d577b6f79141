"""Holds the analysis and replay prompts. Neither has a field for the gold answer."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from offbeat.config import read_yaml
from offbeat.errors import InputError
from offbeat.records import IMAGE_MARK, Problem

_FIELDS = {"analysis": ("question", "wrong", "right"), "replay": ("question", "lesson")}


@dataclass(frozen=True)
class Prompts:
    analysis: str
    replay: str

    def for_analysis(self, problem: Problem, wrong: str, right: str) -> Problem:
        messages = [{"content": problem.prompt}] if isinstance(problem.prompt, str) else problem.prompt
        question = "\n\n".join(str(message["content"]) for message in messages if message.get("content"))
        text = _fill(self.analysis, question=question, wrong=wrong, right=right)
        return Problem(_without_marks(text, problem), tools=problem.tools, images=problem.images)

    def for_replay(self, problem: Problem, lesson: str) -> Problem:
        """Put the lesson into the conversation's last user message."""
        lesson = _without_marks(lesson, problem)
        if isinstance(problem.prompt, str):
            return dataclasses.replace(
                problem, prompt=_fill(self.replay, question=problem.prompt, lesson=lesson)
            )
        messages = [dict(message) for message in problem.prompt]
        last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
        last["content"] = _fill(self.replay, question=str(last["content"]), lesson=lesson)
        return dataclasses.replace(problem, prompt=messages)


def _without_marks(text: str, problem: Problem) -> str:
    """Keep a text that the model had a hand in from asking for more pictures than the problem has."""
    return text.replace(IMAGE_MARK, "[image]") if problem.images else text


def _fill(template: str, **fields: str) -> str:
    """Fill the fields in one pass, so that braces in LaTeX or in a completion stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda match: fields.get(match[1], match[0]), template)


def load_prompts(path: str | None) -> Prompts:
    """Load our prompts, with those in the user's file on top."""
    prompts = read_yaml(Path(__file__).with_name("prompts.yaml"))
    for name, template in (read_yaml(Path(path).expanduser()) if path else {}).items():
        if name not in _FIELDS or not isinstance(template, str):
            raise InputError(
                f"{path}: {name} is not a prompt. The file holds the texts `analysis` and `replay`."
            )
        if missing := [field for field in _FIELDS[name] if f"{{{field}}}" not in template]:
            raise InputError(f"{path}: the {name} prompt needs the field {{{missing[0]}}}.")
        prompts[name] = template
    return Prompts(**prompts)
