"""Sample and score: what rollouts, evaluation and MEL's replays all do."""

import contextlib
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from offbeat.inference import Sampler
from offbeat.records import Attempt, Completion, Group, Prompt, Request, Sample
from offbeat.rewards import Scorer


@dataclass
class Solver:
    sampler: Sampler
    tokenizer: Any
    scorer: Scorer
    context: int | None = None  # the most tokens that its model can take
    run_rewards: Callable[[Callable[[], Any]], Any] = operator.call  # decides on which thread
    # By activity, until someone takes them out.
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def untimed(self) -> "Solver":
        """For work that is no part of a step."""
        return replace(self, seconds=defaultdict(float))

    def fits(self, tokens: int) -> bool:
        return self.context is None or tokens <= self.context

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - started

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        with self.timing("sampling"):
            return self.sampler.sample(requests)

    def text(self, sample: Sample) -> str:
        return self.tokenizer.decode(
            sample.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def score(
        self, prompts: Sequence[Prompt], samples: Sequence[Sequence[Sample]], step: int
    ) -> tuple[list[Group], dict[str, float]]:
        """The scored groups, and the metrics that users' rewards logged."""
        with self.timing("reward"):
            attempts = [
                Attempt(prompt.problem, self.text(sample), sample.token_ids)
                for prompt, group in zip(prompts, samples, strict=True)
                for sample in group
            ]
            scores, logged = self.run_rewards(lambda: self.scorer.score(attempts, step))
        graded = ((attempt.text, score) for attempt, score in zip(attempts, scores, strict=True))
        groups = [
            Group(prompt, [Completion(sample, *next(graded)) for sample in group])
            for prompt, group in zip(prompts, samples, strict=True)
        ]
        return groups, logged
