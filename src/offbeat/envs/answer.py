"""The simplest episode is one answer to a prompt."""

from typing import Any

from offbeat.envs.episodes import Episode, Generate, Sampling
from offbeat.envs.rollout import Envs
from offbeat.records import Problem, Prompt, Segment, Trajectory


class Answers(Envs):
    def play(
        self, prompt: Prompt, seeds: list[int], sampling: Sampling, *_: Any
    ) -> Episode[list[Trajectory]]:
        """Samples a whole group in one request, so that its prompt is computed once."""
        asked = Segment(prompt.ids, images=prompt.problem.images)
        samples = yield Generate(sampling.request(asked.ids, asked.images, seeds))
        return [
            Trajectory.of_answer(prompt.problem, self.renderer.text(one), asked.with_turn(one), one.truncated)
            for one in samples
        ]

    def first_prompt(self, problem: Problem) -> Episode[str | None]:
        yield from ()  # there is nothing to reset
        return None
