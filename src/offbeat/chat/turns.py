"""This module turns a finished conversation into what the model saw and wrote at each of its turns."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import NamedTuple

from offbeat.chat.calls import parse_reply
from offbeat.chat.control_tokens import encode
from offbeat.chat.dialects import is_learned
from offbeat.chat.messages import as_messages, paired, thought_of
from offbeat.chat.renderer import Renderer
from offbeat.chat.template import refusing
from offbeat.chat.turn_text import turn_text
from offbeat.records import Message, Picture, Problem, Segment, Trajectory, turns_of
from offbeat.samples import Sample

log = logging.getLogger("offbeat")


class Example(NamedTuple):
    """After the ids of `context`, the model would write a turn by sampling those of `target`."""

    context: list[int]
    target: list[int]  # the last is the token that stops it
    learned: bool = True  # False where the data give the turn a weight of 0


def turns(
    renderer: Renderer,
    problem: Problem,
    messages: list[Message],
    prompt_ids: list[int] | None = None,
    sampled: Iterable[list[int]] = (),
) -> list[Example]:
    """Gives an `Example` for each assistant message of those that follow a problem's prompt, which begin with one.

    A context is what the chat template gives at that turn, except that earlier thinking stays, as in an episode.
    `sampled` has the ids of the learned turns, less their end tokens, if those are known.
    """
    template, asked = renderer.template, as_messages(problem.prompt)
    with refusing(problem):
        whole = paired([*asked, *map(_written_once, messages)], template.adapted.id_style)
    starts = [at for at in range(len(asked), len(whole)) if whole[at]["role"] == "assistant"]
    context = prompt_ids or template.encode([problem])[0]
    found: list[Example] = []
    bodies = iter(sampled)
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        so_far = dataclasses.replace(problem, prompt=whole[:start]) if found else problem
        turn, following = whole[start], whole[start + 1 : end]
        continues = not found and (template.is_raw(problem) or asked[-1]["role"] == "assistant")
        learned = is_learned(turn, problem.origin)
        target, stop = next(bodies, None) if learned else None, None
        if target is None:
            with refusing(problem):
                target, stop = (_continuation if continues else _body)(renderer, so_far, turn)
        if end is not None or stop is None:
            # Some templates end a turn with the next role's token, or the last turn with a token of its own.
            answers = [{"role": "tool" if turn.get("tool_calls") else "user", "content": "Hello"}]
            gap = renderer.between(so_far, -1, following if end else following or answers)
            stop = gap[0] if gap and gap[0] in renderer.end_tokens else stop
        stop = renderer.tokenizer.eos_token_id if stop is None else stop
        found.append(Example(context, target + [stop] * (stop is not None), learned))
        if end is None:
            break
        if template.adapted.moves_preamble and any(one["role"] == "user" for one in following):
            context = template.encode_as_text(dataclasses.replace(problem, prompt=whole[:end]))
        else:  # without a template nothing closes a turn, so its stop token stays
            keeps_stop = not template.has_template and gap[:1] != [stop]
            context = context + (found[-1].target if keeps_stop else target) + gap
    return found


def as_trajectory(
    renderer: Renderer,
    problem: Problem,
    messages: list[Message],
    prompt_ids: list[int] | None = None,
    truncated: bool = False,
) -> Trajectory:
    """Gives the episode in which a model would have written these messages. One that was cut off has no last stop."""
    found = turns(renderer, problem, messages, prompt_ids)
    if truncated and messages[-1]["role"] == "assistant" and renderer.end_tokens & {*found[-1].target[-1:]}:
        found[-1] = found[-1]._replace(target=found[-1].target[:-1])
    segments, said = as_segments(found, problem.images), [x for x in messages if x["role"] == "assistant"]
    one = Trajectory(problem, said[-1]["content"], segments, turns_of(segments))
    one.stop_reason = "max_tokens" if truncated else "answered"
    if messages[1:] or said[0].get("tool_calls") or thought_of(said[0]):  # its text alone would not tell it
        one.env, one.messages = "transcript", messages
        one.tool_calls = sum(len(x.get("tool_calls", ())) for x in said)
    return one


def as_segments(examples: Iterable[Example], images: tuple[Picture, ...] = ()) -> list[Segment]:
    """Joins the learned turns into as few sequences as hold each in its own context. Usually that is one."""
    segments: list[Segment] = []
    for context, target, _ in filter(lambda example: example.learned, examples):
        if segments and context[: len(known := segments[-1].ids)] == known:
            segments[-1] = (
                segments[-1].with_shown(context[len(known) :]).with_turn(Sample(target, None, False))
            )
        else:
            segments.append(Segment(context, target, images=images))
    return segments


def _body(renderer: Renderer, problem: Problem, turn: Message) -> tuple[list[int], int | None]:
    """Gives a turn's ids, and apart from them the end token with which the template closes it, if there is one."""
    before, text, lost = turn_text(renderer.template, problem, turn)
    if lost and lost not in renderer.warned:
        renderer.warned.add(lost)
        log.warning("%s is learned without its %s. Other rows may be too.", problem.origin, lost)
    length, stop = renderer.turn_end(text)
    if stop is None:  # plain text that parts the turns is the template's, and follows the model's stop
        text = text.rstrip() if turn.get("tool_calls") else text.removesuffix(renderer.after_answer)
    return encode(renderer.tokenizer, text[:length], before or " "), stop


def _continuation(renderer: Renderer, problem: Problem, turn: Message) -> tuple[list[int], None]:
    """Gives the ids of a turn that goes on from the prompt's own text."""
    if turn.get("tool_calls"):
        raise ValueError("a call cannot go on from a prompt that is plain text or has begun the turn")
    before = as_messages(problem.prompt)[-1]["content"][-64:] or " "
    return encode(renderer.tokenizer, renderer.template.outside_turns.hidden(turn["content"]), before), None


def _written_once(message: Message) -> Message:
    """A sampled turn with a broken call keeps its whole text, which holds its sound calls too."""
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    in_text = parse_reply(message["content"]).calls if names else []
    if names and names == [call.name for call in in_text if call.name and call.closed]:
        return {key: value for key, value in message.items() if key != "tool_calls"}
    return message
