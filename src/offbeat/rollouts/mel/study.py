"""Write lessons for many steps at once, and test each by solving its problem again."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from offbeat.config import Config
from offbeat.data import encode_prompt
from offbeat.records import Batch, Completion, Lesson, Problem, Prompt, Request
from offbeat.rewards import states_answer
from offbeat.rollouts.mel.lessons import draw_pairs
from offbeat.rollouts.mel.prompts import Prompts
from offbeat.rollouts.runner import Solver
from offbeat.seeds import derive_seed


@dataclass
class _Candidate:
    """A lesson on its way through the stages. Its verdict stays `too_long` until it has fitted them all."""

    step: int
    problem: Problem
    analysis: Problem
    lesson: Lesson

    def note(self, **fields: object) -> None:
        self.lesson = dataclasses.replace(self.lesson, **fields)  # type: ignore[arg-type]


class Student:
    def __init__(self, config: Config, prompts: Prompts, solver: Solver, analyst: Solver) -> None:
        """`analyst` writes the lessons, and is `solver` itself unless `mel.analyst` names another model."""
        assert config.mel is not None
        self.config, self.mel, self.prompts = config, config.mel, prompts
        self.solver, self.analyst = solver, analyst

    def study(self, batches: Sequence[Batch]) -> dict[int, list[Lesson]]:
        """Each step's lessons, with their verdicts."""
        candidates = [candidate for batch in batches for candidate in self._pair(batch)]
        written = self._analyse(candidates)
        for candidate, replay in self._replay([(c, c.lesson.text) for c in written]):
            leaked = self.mel.drop_leaks and candidate.lesson.leaks
            verdict = "leaked" if leaked else "kept" if replay.score.correct else "failed_replay"
            candidate.note(verdict=verdict, replay=replay.text, replay_correct=replay.score.correct)
        if self.mel.control:
            for candidate, replay in self._replay(_with_anothers_lesson(written)):
                candidate.note(control_correct=replay.score.correct)
        return {batch.step: [c.lesson for c in candidates if c.step == batch.step] for batch in batches}

    def _pair(self, batch: Batch) -> list[_Candidate]:
        return [
            _Candidate(
                batch.step,
                group.prompt.problem,
                self.prompts.for_analysis(
                    group.prompt.problem, group.completions[wrong].text, group.completions[right].text
                ),
                Lesson(index, right, wrong, verdict="too_long"),
            )
            for index, group in enumerate(batch.groups)
            for right, wrong in draw_pairs(
                group, self.mel.pairs, derive_seed(self.config.seed, "pairs", batch.step, index)
            )
        ]

    def _analyse(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Returns the candidates that now have a lesson."""
        # The system prompt says how to answer problems, which is not the job here.
        data = dataclasses.replace(self.config.data, system_prompt=None)
        encoded = [(c, encode_prompt(c.analysis, self.analyst.tokenizer, data)) for c in candidates]
        fitting = [(c, ids) for c, ids in encoded if self.analyst.fits(len(ids) + self.mel.max_tokens)]
        requests = [
            Request(ids, [self._seed("analysis", c)], self.mel.max_tokens, self.config.rollout.temperature)
            for c, ids in fitting
        ]
        written = []
        for (candidate, prompt_ids), (sample,) in zip(fitting, self.analyst.sample(requests), strict=True):
            text, token_ids = self.analyst.text(sample), sample.token_ids
            if self.analyst is not self.solver:  # the policy learns the lesson in its own tokens
                tokenizer = self.solver.tokenizer
                prompt_ids = encode_prompt(candidate.analysis, tokenizer, data)
                end = [] if sample.truncated or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
                token_ids = tokenizer.encode(text, add_special_tokens=False) + end
            gold = candidate.problem.answer
            leaks = gold is not None and states_answer(text, gold)
            candidate.note(prompt_ids=prompt_ids, token_ids=token_ids, text=text, leaks=leaks)
            if not text.strip():
                candidate.note(verdict="empty")
            elif self.solver.fits(len(prompt_ids) + len(token_ids)):
                written.append(candidate)
        return written

    def _replay(self, hinted: list[tuple[_Candidate, str]]) -> list[tuple[_Candidate, Completion]]:
        rollout, tokenizer = self.config.rollout, self.solver.tokenizer
        encoded = [
            (c, encode_prompt(self.prompts.for_replay(c.problem, hint), tokenizer, self.config.data))
            for c, hint in hinted
        ]
        fitting = [(c, ids) for c, ids in encoded if self.solver.fits(len(ids) + rollout.max_tokens)]
        if not fitting:
            return []
        samples = self.solver.sample(
            [
                Request(ids, [self._seed("replay", c)], rollout.max_tokens, rollout.temperature, rollout.stop)
                for c, ids in fitting
            ]
        )
        groups, _ = self.solver.score(
            [Prompt(c.problem, ids) for c, ids in fitting], samples, fitting[0][0].step
        )
        return [(c, group.completions[0]) for (c, _), group in zip(fitting, groups, strict=True)]

    def _seed(self, stage: str, candidate: _Candidate) -> int:
        lesson = candidate.lesson
        return derive_seed(self.config.seed, stage, candidate.step, lesson.group, lesson.right, lesson.wrong)


def _with_anothers_lesson(candidates: list[_Candidate]) -> list[tuple[_Candidate, str]]:
    """Each candidate with the next lesson that is about a different problem."""
    swapped = []
    for index, candidate in enumerate(candidates):
        others = (
            c for c in candidates[index:] + candidates[:index] if c.problem.prompt != candidate.problem.prompt
        )
        if other := next(others, None):
            swapped.append((candidate, other.lesson.text))
    return swapped
