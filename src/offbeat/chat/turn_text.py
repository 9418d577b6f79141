"""This module writes a given turn as the model would have to sample it.

That is what the template writes for the turn after its generation prompt. But a template may show a finished turn
otherwise than it opens a new one: without its thinking, or without the tag with which it opens a thought.
"""

import re
from typing import NamedTuple

from offbeat.chat.adapting import PROBE
from offbeat.chat.messages import THOUGHT_KEYS, as_messages, thought_of
from offbeat.chat.template import MARKER, ChatTemplate
from offbeat.chat.thinking import TAGS, THINKING, opened_by
from offbeat.records import Message, Problem


class TurnText(NamedTuple):
    before: str  # the end of the context
    text: str  # the turn, and whatever the template closes it with
    lost: str = ""  # what of the message has no place in it


def turn_text(template: ChatTemplate, problem: Problem, turn: Message) -> TurnText:
    """Writes the turn that follows a problem's prompt, with stand-ins for the control tokens in it."""
    *past, last = as_messages(problem.prompt)
    past.append(last | {"content": last["content"] + MARKER})

    def written(*new: Message) -> str:
        return template.after_marker(problem, past, list(new), then_model=not new)

    [turn], before = template.hidden([turn], template.every_marker), written()
    opener, closer = _tags(template, before)
    is_open, is_closed = bool(opened_by(before)), before.rstrip().endswith(closer)
    thought, as_typed, bare = _without_thought(turn, opener, closer)
    whole = written(bare if is_closed else turn)
    plain = written(bare) if thought and not is_closed else whole
    lost = "thinking, since the chat template has closed it before the turn" if thought and is_closed else ""
    if bare["content"].strip() not in plain and turn.get("tool_calls"):
        lost = "text beside a call, which the chat template does not write"

    shows_thought = is_closed or not thought or whole.count(thought) > plain.count(thought)
    if whole.startswith(before) and shows_thought and (not is_open or closer in whole[len(before) :]):
        return TurnText(before, whole[len(before) :], lost)

    head = written({"role": "assistant", "content": PROBE}).partition(PROBE)[0]
    empty_thought = rf"(?:\s*(?:{re.escape(opener)}|{re.escape(closer)}))*"
    stem = re.match(re.escape(re.sub(rf"{empty_thought}\s*\Z", "", before)) + empty_thought, plain)
    start = next((one for one in (head, stem[0] if stem else before) if plain.startswith(one)), None)
    if start is None or not _bare(before).startswith(_bare(start)):
        raise ValueError("it shows a finished turn with another start than the one that the model is given")
    reply = plain[len(start) :]
    if is_closed or not (thought or is_open):
        return TurnText(before, reply, lost)
    if is_open:
        return TurnText(
            before, _rest_of_thought(thought, as_typed, opener, closer, before.endswith("\n")) + reply, lost
        )
    space = start.removeprefix(before) if start.startswith(before) else ""
    space = "" if any(tag in space for tag in TAGS) else space
    typed = as_typed or f"{opener}\n" + _rest_of_thought(thought, "", opener, closer, on_own_line=True)
    return TurnText(before, space + typed + reply, lost)


def _bare(text: str) -> str:
    return re.sub("|".join([*map(re.escape, TAGS), r"\s"]), "", text)


def _tags(template: ChatTemplate, before: str) -> tuple[str, str]:
    """Returns the tags of thinking that the context ends on, or else those that the template knows."""
    ending, source = before.rstrip(), template.adapted.source()
    pairs = list(THINKING.items())
    return next(
        (pair for pair in pairs if ending.endswith(pair)),
        next((pair for pair in pairs if pair[1] in source), pairs[0]),
    )


def _without_thought(turn: Message, opener: str, closer: str) -> tuple[str, str, Message]:
    """Returns a turn's thinking, the same with its tags if it stands in the content, and the rest of the turn."""
    bare = {key: value for key, value in turn.items() if key not in THOUGHT_KEYS}
    thinking, found, reply = turn["content"].rpartition(closer)
    if not found:
        return thought_of(turn).strip(), "", bare
    as_typed = turn["content"].removesuffix(reply.lstrip())
    thought = thinking.strip().removeprefix(opener).strip()
    bare["content"] = reply.lstrip()
    return (thought, as_typed, bare) if thought else (thought_of(turn).strip(), "", bare)


def _rest_of_thought(thought: str, as_typed: str, opener: str, closer: str, on_own_line: bool) -> str:
    """Writes a thought from after its opening tag. A tag that stands on its own line is closed on one."""
    if as_typed:
        rest = as_typed.lstrip().removeprefix(opener)
        return rest.lstrip() if on_own_line else rest
    return f"{thought}\n{closer}" + "\n\n" * (closer == "</think>") if on_own_line else thought + closer
