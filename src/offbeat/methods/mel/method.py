"""MEL is a policy gradient that also has the model write lessons, and learn those that proved useful."""

import dataclasses
import time
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from offbeat.config import ModelSettings
from offbeat.config.parts import FrozenModel
from offbeat.envs import Episode
from offbeat.errors import InputError
from offbeat.inputs import Inputs
from offbeat.inputs.reading import load_renderer
from offbeat.learner import Learner
from offbeat.methods.mel.generator import LessonGenerator
from offbeat.methods.mel.lessons import lesson_lines, lesson_metrics, lesson_samples, time_share
from offbeat.methods.mel.prompts import load_prompts
from offbeat.methods.method import State
from offbeat.methods.policy_gradient import PolicyGradient
from offbeat.records import Batch
from offbeat.samples import TrainSample


class MetaExperience(PolicyGradient):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        assert self.config.mel
        self.mel, analyst = self.config.mel, None
        if self.mel.analyst:
            if shown := next((problem for problem in inputs.data.train if problem.images), None):
                raise InputError(
                    f"{shown.origin} has a picture, but mel.analyst is shown only text. "
                    "Remove it, and the policy writes its own lessons."
                )
            frozen = ModelSettings.of(self.config).frozen(self.mel.analyst)
            analyst = load_renderer(frozen, self.config.data)
            self.models = {"analyst": FrozenModel(self.mel.analyst, samples=True)}
        prompts = load_prompts(self.mel.prompts)
        self.generator = LessonGenerator(
            self.config, self.mel, prompts, inputs.renderer, inputs.envs, analyst
        )

    def collect(self, steps: range, version: int, state: State) -> Episode[list[Batch]]:
        started = time.perf_counter()
        batches = yield from super().collect(steps, version, state)
        sampled = time.perf_counter()
        lessons = yield from self.generator.lessons(batches)
        seconds = {"sampling_seconds": sampled - started, "lesson_seconds": time.perf_counter() - sampled}
        shares = {name: value / len(steps) for name, value in seconds.items()}
        return [
            dataclasses.replace(batch, extras=shares | {"lessons": msgspec.to_builtins(lessons[batch.step])})
            for batch in batches
        ]

    def credit(self, batch: Batch, learner: Learner) -> list[TrainSample]:
        # At weight 0 lessons are only measured, so that the weights equal the base method's to the last bit.
        lessons = lesson_samples(batch, self.mel.weight) if self.mel.weight else []
        return super().credit(batch, learner) + lessons

    def measure(
        self,
        batch: Batch,
        scored: Sequence[tuple[TrainSample, list[float]]],
        learner: Learner,
        seconds: float,
    ) -> dict[str, Any]:
        lessons = lesson_samples(batch, self.mel.weight)
        logprobs = [row for sample, row in scored if sample.loss == "nll"]
        if lessons and not logprobs:
            logprobs = learner.logprobs(lessons)
        others = [sample for sample, _ in scored if sample.loss != "nll"]
        return lesson_metrics(batch, logprobs) | {
            "mel/time_share": time_share(batch, others, lessons, seconds)
        }

    def logs(self, batch: Batch) -> dict[str, Iterable[dict[str, Any]]]:
        return {"lessons": lesson_lines(batch)} if batch.extras["lessons"] else {}
