"""Holds one episode as it grows, and keeps it within its limits. A token's mask says who wrote it."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from offbeat.config.schema import Rollout
from offbeat.records import Message, Problem, Row, Transcript
from offbeat.rollouts.agents.chat import Chat
from offbeat.rollouts.runner import Episode, Generate
from offbeat.samples import Request, Sample, TopLogprobs
from offbeat.seeds import derive_seed

_ROOM_TO_ANSWER = (
    64  # tokens that a result leaves for the next turn, or a quarter of what is left if that is less
)
_LONGEST_TOKEN = 64  # characters; it only spares the tokenizer a result of many megabytes


class NoRoom(Exception):
    """The model has no room left for another turn."""


def without_middle(text: str, keep: int) -> str:
    """Keep this many of a text's characters: "abcdefgh" with 4 gives "ab[4 characters cut]gh"."""
    if len(text) <= keep:
        return text
    return f"{text[: keep - keep // 2]}[{len(text) - keep} characters cut]{text[len(text) - keep // 2 :]}"


def most_that_fits(most: int, fits: Callable[[int], bool]) -> int:
    """Find a number up to `most` that fits where the next does not, or else 0."""
    return most if fits(most) else max(bisect.bisect(range(most), False, key=lambda n: not fits(n)) - 1, 0)


@dataclasses.dataclass
class OpenRow:
    prompt_ids: list[int]
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    loss_mask: list[bool] = dataclasses.field(default_factory=list)
    candidates: list[list[int]] = dataclasses.field(default_factory=list)
    top_logprobs: list[TopLogprobs] = dataclasses.field(default_factory=list)

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.token_ids

    def extend(
        self,
        ids: list[int],
        logprobs: list[float] | None = None,
        candidates: list[list[int]] | None = None,
        top_logprobs: list[TopLogprobs] | None = None,
    ) -> None:
        """Add tokens. Only those that the model drew come with log-probs."""
        self.token_ids += ids
        self.logprobs += logprobs or [0.0] * len(ids)
        self.loss_mask += [logprobs is not None] * len(ids)
        self.candidates += candidates or [[]] * len(ids)
        self.top_logprobs += top_logprobs or [[]] * len(ids)

    def cut(self, length: int) -> None:
        for per_token in (self.token_ids, self.logprobs, self.loss_mask, self.candidates, self.top_logprobs):
            del per_token[length:]

    def as_sample(self, truncated: bool = False) -> Sample:
        candidates = self.candidates if any(self.candidates) else None
        top_logprobs = self.top_logprobs if any(self.top_logprobs) else None
        return Sample(self.token_ids, self.logprobs, truncated, self.loss_mask, candidates, top_logprobs)


class Trajectory:
    def __init__(self, chat: Chat, problem: Problem, request: Request, limits: Rollout) -> None:
        """`request` has the episode's seed, its temperature, and its budget of tokens."""
        self.chat, self.problem, self.request, self.limits = chat, problem, request, limits
        self.messages: list[Message] = []
        self.row, self.last_turn = OpenRow([]), Sample([], [], False)
        self.rows: list[OpenRow] = []
        self.last_prompt_ids: list[int] = []
        self.turns = self.calls = self.errors = 0
        self.stop_reason = "error"  # until it has ended in a better way

    @property
    def left(self) -> int:
        """This counts the tokens that may still follow in the present row."""
        budget = self.request.max_tokens - sum(len(row.token_ids) for row in self.rows)
        context = self.chat.codec.context
        return budget if context is None else min(budget, context - len(self.row.ids))

    def start_row(self, prompt_ids: list[int]) -> None:
        self.rows.append(row := OpenRow(prompt_ids))
        self.row = row

    def mark(self) -> Callable[[], None]:
        """Return a function that takes back all that is added from now on, for a request that gets no answer."""
        row, lengths, messages = self.row, [len(one.token_ids) for one in self.rows], len(self.messages)

        def undo() -> None:
            del self.rows[len(lengths) :], self.messages[messages:]
            for one, length in zip(self.rows, lengths, strict=True):
                one.cut(length)
            self.row = row

        return undo

    def take_turn(
        self, max_tokens: int | None = None, stop: tuple[str, ...] = (), **watch: Any
    ) -> Episode[Sample | None]:
        """Let the model write. The result is None if the turn was cancelled."""
        if self.left < 1:
            raise NoRoom
        request = dataclasses.replace(
            self.request,
            prompt_ids=self.row.ids,
            seeds=[derive_seed(*self.request.seeds, self.turns)],
            max_tokens=min(filter(None, (self.left, self.limits.turn_tokens, max_tokens))),
            stop=self.request.stop + stop,
        )
        for sample in (yield Generate(request, **watch)):
            self.row.extend(sample.token_ids, sample.logprobs, sample.candidates, sample.top_logprobs)
            self.turns, self.last_turn, self.last_prompt_ids = self.turns + 1, sample, request.prompt_ids
            return sample
        return None

    def within_tool_tokens(self, message: Message) -> Message:
        text, limit = message["content"], self.limits.tool_tokens

        def fits(keep: int) -> bool:
            cut = without_middle(text, keep)
            return (
                len(
                    self.chat.codec.tokenizer.encode(cut, add_special_tokens=False, split_special_tokens=True)
                )
                <= limit
            )

        return message | {
            "content": without_middle(text, most_that_fits(min(len(text), _LONGEST_TOKEN * limit), fits))
        }

    def show(self, messages: list[Message], then_model: bool = True) -> bool:
        """Add messages after the model's turn, with their text cut to the room left. False says that none fits."""
        room = self.left - (max(min(self.left // 4, _ROOM_TO_ANSWER), 1) if then_model else 0)
        found: dict[int, tuple[list[Message], list[int]]] = {}

        def fits(keep: int) -> bool:
            if keep not in found:
                cut = [message | {"content": _shorter(message["content"], keep)} for message in messages]
                found[keep] = cut, self.chat.between(self.row.ids[-1], cut, then_model)
            return len(found[keep][1]) <= room

        longest = max(len(message["content"]) for message in messages)
        fits(keep := most_that_fits(min(longest, _LONGEST_TOKEN * max(room, 0)), fits))
        cut, ids = found[keep]
        if len(ids) > self.left - then_model:
            return False
        self.messages += cut
        self.row.extend(ids)
        return True

    def finished(self, seed: int) -> tuple[Sample, Transcript]:
        truncated = self.stop_reason in ("max_tokens", "turn_tokens")
        first, *others = [row for row in self.rows if any(row.loss_mask)] or [OpenRow(self.row.prompt_ids)]
        runs = itertools.groupby(zip(first.token_ids, first.loss_mask, strict=True), lambda pair: pair[1])
        return first.as_sample(truncated), Transcript(
            self.problem.prompt,
            first.prompt_ids,
            self.messages,
            self.stop_reason,
            self.turns,
            self.calls,
            self.errors,
            [Row(row.prompt_ids, row.as_sample()) for row in others],
            seed,
            [(self.chat.codec.decode([token for token, _ in run], special=True), own) for own, run in runs],
        )


def _shorter(text: str, keep: int) -> str:
    return min(text, without_middle(text, keep), key=len)  # the mark may be longer than what it replaces
