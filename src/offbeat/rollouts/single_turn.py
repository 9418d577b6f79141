"""The simplest episode answers a prompt once for each seed, and has the answers scored."""

from dataclasses import dataclass
from typing import Any

from offbeat.records import Attempt, Completion, Group, Prompt, Request, Sample
from offbeat.rollouts.runner import Episode, Generate, Grade


@dataclass(frozen=True)
class Codec:
    """A codec is what an episode knows of a model: its tokenizer, and the most tokens that it can take."""

    tokenizer: Any
    context: int | None = None

    def text(self, sample: Sample) -> str:
        return self.tokenizer.decode(
            sample.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def fits(self, tokens: int) -> bool:
        return self.context is None or tokens <= self.context


def answer(
    prompt: Prompt, request: Request, codec: Codec, step: int, evaluating: bool = False
) -> Episode[tuple[Group, dict[str, float]]]:
    """Return the scored group, and the metrics that the rewards logged for its step."""
    samples = yield Generate(request)
    attempts = [Attempt(prompt.problem, codec.text(sample), sample.token_ids) for sample in samples]
    scores, logged = yield Grade(attempts, step, evaluating)
    return Group(prompt, list(map(Completion, samples, (one.text for one in attempts), scores))), logged
