"""This module chooses `rollout.max_tokens` for a user who has not set it."""

from collections.abc import Iterable, Sequence

from offbeat.chat.template import ChatTemplate
from offbeat.chat.thinking import THINKING
from offbeat.config import Config
from offbeat.data.prompts import token_counts
from offbeat.records import Problem

ANSWER_TOKENS = 512
THINKING_TOKENS = 8192
CALL_TOKENS = 256  # for each turn that calls a tool or makes a move, with the template's marks around it
_MEASURED = 1000  # prompts of each set


def default_max_tokens(
    config: Config, template: ChatTemplate, context: int | None, sets: Iterable[Sequence[Problem]] = ()
) -> int:
    """Returns room for an answer, and for every turn's call and result, as far as the model's context allows.

    With the default limits, an episode of a model that does not think gets 512 + 8 × (256 + 1024) = 10,752.
    """
    rollout = config.rollout
    samples = [[one for one in rows[:: len(rows) // _MEASURED + 1] if one.prompt] for rows in sets]
    firsts = [sample[0] for sample in samples if sample] or [Problem("Hello")]
    wanted = THINKING_TOKENS if any(thinks(template, one) for one in firsts) else ANSWER_TOKENS
    if config.has_turns:
        wanted += rollout.max_turns * ((rollout.turn_tokens or CALL_TOKENS) + rollout.tool_tokens)
    if context is None:
        return wanted
    least = min(ANSWER_TOKENS, context // 2)
    if wanted == least:
        return least
    # A prompt that leaves no room for the budget is left out, but one outlier must not cut every answer short.
    lengths = (sorted(token_counts(template, sample)) for sample in samples if sample)
    longest = max((one[len(one) * 99 // 100] for one in lengths), default=0)
    return max(least, min(wanted, context - max(longest, context // 4)))


def thinks(template: ChatTemplate, problem: Problem) -> bool:
    """Tells whether the chat template or the prompt knows of thinking, and has not closed it before the answer."""
    prompt = template.render(problem)
    known = f"{getattr(template.tokenizer, 'chat_template', '')} {prompt}"
    closed = prompt.rstrip().endswith(tuple(THINKING.values()))
    return not closed and any(tag in known for pair in THINKING.items() for tag in pair)
