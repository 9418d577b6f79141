"""Defines the records that go into and come out of a sampler and a learner. They hold ids, and never text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeVar

T = TypeVar("T")
# These are the ids and log-probs of the likeliest tokens at one position, in falling order.
TopLogprobs = list[tuple[int, float]]
Grammars = tuple[
    tuple[int, int, str], ...
]  # each says that `token_ids[start:end]` were drawn under a grammar
PerToken = float | list[float]  # one value for all of a sequence's tokens, or one for each


def written(per_token: Sequence[T], loss_mask: Sequence[bool] | None) -> Sequence[T]:
    """Keep the values of the tokens that the model wrote, which alone count in any loss or metric."""
    if loss_mask is None:
        return per_token
    return [value for value, own in zip(per_token, loss_mask, strict=True) if own]


@dataclass(frozen=True, slots=True)
class Picture:
    """A picture is an image file that has been checked. Its bytes are in `data`, or else at `path`."""

    digest: str  # the SHA-256 of its bytes
    size: tuple[int, int]  # width and height, once it is upright
    format: str
    path: str = field(default="", compare=False)
    data: bytes = field(default=b"", compare=False, repr=False)
    name: str = field(default="", compare=False)  # the path as its row gives it

    @property
    def file_name(self) -> str:
        return f"{self.digest[:32]}.{self.format}"


@dataclass(frozen=True, slots=True)
class Truncation:
    """A truncation keeps only the likeliest tokens as candidates. Under a `top_k`, samples record them."""

    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


@dataclass(frozen=True, slots=True)
class Request:
    """A request asks an engine for one completion of the prompt per seed. Temperature 0 is greedy."""

    prompt_ids: list[int]
    seeds: list[int]
    max_tokens: int
    temperature: float
    stop: tuple[str, ...] = ()
    # Requests with one key share a prompt or extend each other, so their cache is kept, and on one worker.
    cache_key: int | None = None
    images: tuple[Picture, ...] = ()  # for the placeholders in the prompt
    truncation: Truncation | None = None
    top_logprobs: int = 0  # samples record this many of the likeliest tokens at each position
    grammar: str | None = None  # in llguidance's Lark; only the tokens that it allows are drawn
    resumed: int = 0  # this many of the prompt's last tokens began the completion, before it was interrupted

    @property
    def start(self) -> int:
        """This is where the completion begins, for its stop texts and its grammar."""
        return len(self.prompt_ids) - self.resumed

    def after(self, seed: int, drawn: list[int]) -> Self:
        """Ask for the rest of one seed's completion, which goes on with that seed's next random numbers."""
        left, resumed = self.max_tokens - len(drawn), self.resumed + len(drawn)
        return replace(
            self, prompt_ids=self.prompt_ids + drawn, seeds=[seed], max_tokens=left, resumed=resumed
        )


@dataclass(frozen=True, slots=True)
class Sample:
    """A sample is what follows a prompt, end token included."""

    token_ids: list[int]
    logprobs: list[float] | None  # at the sampling temperature; a rollout file may lack them
    truncated: bool
    candidates: list[list[int]] | None = None  # for each token, those over which its log-prob is normalised
    top_logprobs: list[TopLogprobs] | None = None  # for each token, as the sampler saw them
    versions: list[int] | None = None  # of the weights that drew each token, which the runner fills in

    def followed_by(self, rest: Self) -> Self:
        names = "token_ids", "logprobs", "candidates", "top_logprobs", "versions"
        both = {name: (own, getattr(rest, name) or []) for name in names if (own := getattr(self, name))}
        return replace(rest, **{name: own + more for name, (own, more) in both.items()})


@dataclass(frozen=True, slots=True)
class TrainSample:
    """A train sample is a sequence to learn from, or to score. It says all that the learner needs of a method.

    Token t adds `weight[t] · loss[t]` to the sum that is minimised. Under "policy_gradient", its loss is what the
    call's `Loss` makes of its log-prob, old log-prob and advantage. Under "nll" it is −logp.
    """

    prompt_ids: list[int]
    token_ids: list[int]
    old_logprobs: list[float] | None = None  # under the weights that sampled each token
    advantage: PerToken = 0.0
    weight: PerToken = 1.0  # such as 1 / N, for a mean over N tokens
    loss: Literal["policy_gradient", "nll"] = "policy_gradient"
    temperature: float = 1.0
    loss_mask: list[bool] | None = None  # False on tokens that the model did not write
    images: tuple[Picture, ...] = ()  # for the placeholders in the prompt
    candidates: list[list[int]] | None = None  # for each token, those over which its log-prob is normalised
    top_logprobs: list[TopLogprobs] | None = (
        None  # for each token, as the sampler saw them, for score centering
    )
    grammars: Grammars = ()  # a log-prob is normalised over the tokens that its grammar allowed
    teacher_logprobs: list[float] | None = None  # for the loss's `teacher_weight`
    versions: list[int] | None = field(default=None, compare=False)  # of each token's sampler, for metrics

    @property
    def input_ids(self) -> list[int]:
        return self.prompt_ids + self.token_ids[:-1]  # the last token predicts nothing
