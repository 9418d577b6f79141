"""This module grows one episode's trajectory turn by turn, and keeps it within its limits."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from offbeat.chat.messages import without_images
from offbeat.chat.renderer import Renderer
from offbeat.config.schema import Rollout
from offbeat.envs.episodes import Episode, Generate, Sampling
from offbeat.records import IMAGE_MARK, Message, Problem, Segment, Trajectory, Turn
from offbeat.samples import Sample
from offbeat.seeds import derive_seed

# A result leaves this many tokens for the next turn, or a quarter of what is left if that is less.
_ROOM_TO_ANSWER = 64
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
class Context:
    """A context is what the model of one episode has before it. All that is put there goes into the trajectory."""

    trajectory: Trajectory
    renderer: Renderer
    limits: Rollout
    sampling: Sampling  # whose `max_tokens` is the whole episode's budget
    seed: int  # of this episode's tokens
    cache_key: int | None = None
    change: Callable[[Problem], Problem] | None = None  # of each prompt, as the model alone sees it
    at: int = 0  # the segment that the next turn extends

    @property
    def segment(self) -> Segment:
        return self.trajectory.segments[self.at]

    @property
    def left(self) -> int:
        """This counts the tokens that may still follow in the present segment."""
        budget = self.sampling.max_tokens - sum(len(one.token_ids) for one in self.trajectory.segments)
        room = self.renderer.context
        return budget if room is None else min(budget, room - len(self.segment.ids))

    def open(self, problem: Problem) -> None:
        """Starts a new segment with a problem's prompt."""
        problem = self.change(problem) if self.change else problem
        self.start(Segment(self.renderer.opening(problem), images=problem.images))

    def start(self, segment: Segment) -> None:
        self.at = len(self.trajectory.segments)
        self.trajectory.segments.append(segment)

    def mark(self) -> Callable[[], None]:
        """Returns a function that takes back all that is shown from now on, for a request that gets no answer."""
        trajectory = self.trajectory
        before = self.at, list(trajectory.segments), list(trajectory.messages)

        def undo() -> None:
            self.at, trajectory.segments, trajectory.messages = before

        return undo

    def take_turn(
        self,
        max_tokens: int | None = None,
        stop: tuple[str, ...] = (),
        grammar: str | None = None,
        top_logprobs: int = 0,
        **watch: Any,
    ) -> Episode[Sample | None]:
        """Lets the model write. The result is None if the turn was cancelled."""
        if self.left < 1:
            raise NoRoom
        before, turns = self.segment, self.trajectory.turns
        most = min(filter(None, (self.left, self.limits.turn_tokens, max_tokens)))
        stop, kept = self.sampling.stop + stop, self.sampling.top_logprobs
        sampling = dataclasses.replace(
            self.sampling, max_tokens=most, stop=stop, grammar=grammar, top_logprobs=max(kept, top_logprobs)
        )
        request = sampling.request(
            before.ids, before.images, [derive_seed(self.seed, len(turns))], self.cache_key
        )
        for sample in (yield Generate(request, **watch)):
            tops = [top[:kept] for top in sample.top_logprobs or () if kept]  # as many as in every other turn
            recorded = dataclasses.replace(sample, top_logprobs=tops)
            self.trajectory.segments[self.at] = before.with_turn(recorded, grammar)
            turns.append(Turn(self.at, len(before.token_ids), len(self.segment.token_ids)))
            self.trajectory.text = self.renderer.text(sample)
            return sample
        return None

    def within_tool_tokens(self, message: Message) -> Message:
        text, limit, encode = message["content"], self.limits.tool_tokens, self.renderer.tokenizer.encode

        def fits(keep: int) -> bool:
            cut = _cut(message, keep, without_middle)["content"]
            return len(encode(cut, add_special_tokens=False, split_special_tokens=True)) <= limit

        keep = most_that_fits(min(len(text), _LONGEST_TOKEN * limit), fits)
        return _cut(message, keep, without_middle)

    def show(self, before: Problem, messages: list[Message], then_model: bool = True) -> bool:
        """Adds messages after the model's turn, with their text cut to the room left. False says that none fits.

        The prompt of `before` is the conversation that led to that turn.
        """
        messages = messages if then_model else list(map(without_images, messages))  # nobody would look
        room = self.left - (max(min(self.left // 4, _ROOM_TO_ANSWER), 1) if then_model else 0)
        found: dict[int, tuple[list[Message], list[int]]] = {}

        def fits(keep: int) -> bool:
            if keep not in found:
                cut = [_cut(message, keep, _shorter) for message in messages]
                found[keep] = cut, self.renderer.between(before, self.segment.ids[-1], cut, then_model)
            return len(found[keep][1]) <= room

        longest = max(len(message["content"]) for message in messages)
        fits(keep := most_that_fits(min(longest, _LONGEST_TOKEN * max(room, 0)), fits))
        cut, ids = found[keep]
        if len(ids) > self.left - then_model:
            return False
        self.trajectory.messages += map(without_images, cut)
        images = (*self.segment.images, *(picture for one in cut for picture in one.get("images", ())))
        self.trajectory.segments[self.at] = dataclasses.replace(self.segment.with_shown(ids), images=images)
        return True

    def spans(self) -> list[tuple[str, bool]]:
        """Gives the first segment's text in pieces, and says of each whether the model wrote it."""
        first = self.trajectory.first
        runs = itertools.groupby(zip(first.token_ids, first.mask, strict=True), lambda pair: pair[1])
        return [(self.renderer.decode([token for token, _ in run], special=True), own) for own, run in runs]


def _cut(message: Message, keep: int, shorten: Callable[[str, int], str]) -> Message:
    """Shortens a message's text, and leaves the marks of its pictures."""
    pieces = message["content"].split(IMAGE_MARK) if "images" in message else [message["content"]]
    is_whole = len(message["content"]) <= keep
    cut = pieces if is_whole else [shorten(piece, keep // len(pieces)) for piece in pieces]
    return message | {"content": IMAGE_MARK.join(cut)}


def _shorter(text: str, keep: int) -> str:
    return min(text, without_middle(text, keep), key=len)  # the mark may be longer than what it replaces
