"""The simplest episode answers a prompt once for each seed, and has the answers scored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from offbeat.records import Attempt, Completion, Group, Problem, Prompt
from offbeat.rollouts.runner import Episode, Generate, Grade
from offbeat.samples import Request, Sample

Scored = tuple[Group, dict[str, float]]  # with the metrics that the rewards logged for its step


@dataclass(frozen=True)
class Codec:
    """A codec is what an episode knows of a model: its tokenizer, and the most tokens that it can take."""

    tokenizer: Any
    context: int | None = None

    def text(self, sample: Sample) -> str:
        return self.decode(sample.token_ids)

    def decode(self, token_ids: list[int], special: bool = False) -> str:
        return self.tokenizer.decode(
            token_ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def fits(self, tokens: int) -> bool:
        return self.context is None or tokens <= self.context


@dataclass(frozen=True)
class Replay:
    """A replay starts an episode from an earlier one's state, and shows the model a changed prompt."""

    seed: int
    change: Callable[[Problem], Problem]


class Player(Protocol):
    def play(
        self,
        prompt: Prompt,
        request: Request,
        step: int,
        evaluating: bool = False,
        replay: Replay | None = None,
    ) -> Episode[Scored]:
        """Run one episode for each of the request's seeds, within its limits, and score them as a group."""

    def abandon(self) -> None:
        """Clean up after the episodes that will never end."""


@dataclass(frozen=True)
class SingleTurn:
    codec: Codec

    def play(
        self,
        prompt: Prompt,
        request: Request,
        step: int,
        evaluating: bool = False,
        replay: Replay | None = None,
    ) -> Episode[Scored]:
        samples = yield Generate(request)
        attempts = [
            Attempt(prompt.problem, self.codec.text(one), one.token_ids, prompt_ids=request.prompt_ids)
            for one in samples
        ]
        scores, logged = yield Grade(attempts, step, evaluating)
        return Group(prompt, list(map(Completion, samples, (one.text for one in attempts), scores))), logged

    def abandon(self) -> None:
        """A single turn holds nothing."""
