"""This policy gradient learns from a rollout file, ours or anyone's, and samples nothing."""

import logging
from typing import Any

from offbeat.data import RecordedGroup, encode_prompt
from offbeat.envs import Episode
from offbeat.envs.metrics import rollout_metrics
from offbeat.errors import InputError
from offbeat.formats.lines import from_rollout
from offbeat.inputs import Inputs
from offbeat.learner import Learner
from offbeat.learner.interface import with_old_logprobs
from offbeat.methods.method import State
from offbeat.methods.order import problems_for
from offbeat.methods.policy_gradient import PolicyGradient
from offbeat.records import Batch, Group, Problem, Segment, Trajectory
from offbeat.samples import TrainSample

log = logging.getLogger("offbeat")


class Recorded(PolicyGradient):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        config, recorded = inputs.config, inputs.recorded
        self.tokenizer, self.architecture = inputs.renderer.tokenizer, inputs.architecture
        self.groups = [group for group in map(self._group, recorded) if group.trajectories]
        left_out = sum(len(g.completions) for g in recorded) - sum(len(g.trajectories) for g in self.groups)
        if not self.groups:
            raise InputError(f"No rollout in {config.data.rollouts} fits the model's context.")
        if left_out:
            log.warning("Left out %d rollouts that are empty or do not fit the model's context.", left_out)
        if not any(group.has_signal for group in self.groups):
            log.warning("No prompt in %s has completions whose rewards differ.", config.data.rollouts)
        # Our own files are shuffled already, and in their order they replay the offline run that they came from.
        self.in_order = all(group.prompt_ids or "messages" in group.completions[0] for group in recorded)
        segments = (one for group in self.groups for each in group.trajectories for one in each.written)
        if self.objective.uses_old_logprobs and any(one.logprobs is None for one in segments):
            message = "%s needs old log-probs and %s has none, so they are taken from the starting model."
            log.warning(message, config.algorithm.name, config.data.rollouts)

    def collect(self, steps: range, version: int, state: State) -> Episode[list[Batch]]:
        yield from ()  # this episode needs nothing
        return [Batch(step, version, own, rollout_metrics(own)) for step in steps for own in [self._of(step)]]

    def credit(self, batch: Batch, learner: Learner) -> list[TrainSample]:
        samples = super().credit(batch, learner)
        needed = self.objective.uses_old_logprobs
        return with_old_logprobs(samples, learner, reference=True) if needed else samples

    def _of(self, step: int) -> list[Group]:
        per_step = self.config.rollout.prompts
        chosen = problems_for(step, per_step, len(self.groups), self.config.seed)
        if self.in_order:
            positions = range(step * per_step, (step + 1) * per_step)
            chosen = [p if p < len(self.groups) else i for p, i in zip(positions, chosen, strict=True)]
        return [self.groups[index] for index in chosen]

    def _group(self, recorded: RecordedGroup) -> Group:
        ids, problem, kept = recorded.prompt_ids or [], recorded.problem, []
        if not ids and not all("messages" in line for line in recorded.completions):
            ids = encode_prompt(problem, self.tokenizer, self.config.data)
        for line in recorded.completions:
            trajectory = self._trajectory({"prompt_ids": ids} | line, problem)
            segments = trajectory.written if trajectory.env else trajectory.segments
            for segment in segments:
                listed = [max(own, default=0) for own in segment.candidates or ()]
                listed += [max(own)[0] for own in segment.top_logprobs or () if own]
                self._check_ids(segment.ids + listed, line["origin"])
                self._check_grammars(segment, line["origin"])
                self._check_pictures(segment, line["origin"])
                if self.config.algorithm.score_centering and not segment.top_logprobs:
                    raise InputError(
                        f"{line['origin']} does not record the sampler's likeliest tokens, which score centering "
                        "needs. Set algorithm.score_centering=0, or sample again with it on."
                    )
            if all(segment.token_ids and self.inputs.renderer.fits(len(segment.ids)) for segment in segments):
                kept.append(trajectory)
        return Group(problem, kept)

    def _trajectory(self, line: Any, problem: Problem) -> Trajectory:
        ids, end = line["token_ids"], self.tokenizer.eos_token_id
        if ids is None:
            ids = self.tokenizer.encode(line["completion"], add_special_tokens=False)
            if not line["truncated"] and end is not None and ids[-1:] != [end]:
                ids.append(end)
        elif "messages" not in line:
            self._check_ids(ids, line["origin"], line["completion"])
        elif line["spans"]:
            self._check_ids(ids, line["origin"], "".join(text for text, _ in line["spans"]))
        correct = line["reward"] is not None and line["reward"] >= self.config.correct_at
        return from_rollout(line | {"token_ids": ids, "correct": correct}, problem)

    def _check_grammars(self, segment: Segment, origin: str) -> None:
        from offbeat.models.grammars import Matcher

        try:
            for *_, grammar in segment.grammars:
                Matcher(self.inputs.renderer, grammar)
        except InputError as error:
            raise InputError(f"{origin} was sampled under a grammar. {error}") from None

    def _check_pictures(self, segment: Segment, origin: str) -> None:
        if not segment.images:
            return
        processor = self.tokenizer.processor
        results = [token for token, own in zip(segment.token_ids, segment.mask, strict=True) if not own]
        found = (segment.prompt_ids + results).count(processor.image_token_id)
        needed = sum(map(processor.count, segment.images))
        if found != needed:
            raise InputError(
                f"{origin}: its prompt_ids have {found} tokens for pictures, where the processor makes {needed}. "
                "Use the model and the data.processor_kwargs that sampled it."
            )

    def _check_ids(self, ids: list[int], origin: str, text: str | None = None) -> None:
        def spell() -> bool:
            forms = (self.tokenizer.decode(ids, skip_special_tokens=skip) for skip in (True, False))
            return text is None or any("".join(form.split()) == "".join(text.split()) for form in forms)

        if not (all(0 <= token < self.architecture.vocab_size for token in ids) and spell()):
            raise InputError(
                f"{origin}: its ids come from another tokenizer than {self.config.model}'s. "
                "Use that model, or keep only the columns prompt, completion and reward."
            )
