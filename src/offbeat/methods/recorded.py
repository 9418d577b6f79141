"""This policy gradient learns from a rollout file, ours or anyone's, and samples nothing."""

import dataclasses
import logging

from offbeat.data import RecordedCompletion, RecordedGroup, encode_prompt
from offbeat.errors import InputError
from offbeat.inputs import Inputs
from offbeat.learner import Learner
from offbeat.methods.method import State
from offbeat.methods.order import problems_for
from offbeat.methods.policy_gradient import PolicyGradient
from offbeat.models import context_length
from offbeat.records import Batch, Completion, Group, Problem, Prompt, Score
from offbeat.rollouts.metrics import rollout_metrics
from offbeat.rollouts.runner import Episode
from offbeat.samples import Sample, TrainSample

log = logging.getLogger("offbeat")


class Recorded(PolicyGradient):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        config, recorded = inputs.config, inputs.recorded
        self.tokenizer, self.architecture = inputs.codec.tokenizer, inputs.architecture
        self.groups = [group for group in map(self._group, recorded) if group.completions]
        left_out = sum(len(g.completions) for g in recorded) - sum(len(g.completions) for g in self.groups)
        if not self.groups:
            raise InputError(f"No rollout in {config.data.rollouts} fits the model's context.")
        if left_out:
            log.warning("Left out %d rollouts that are empty or do not fit the model's context.", left_out)
        if not any(group.has_signal for group in self.groups):
            log.warning("No prompt in %s has completions whose rewards differ.", config.data.rollouts)
        # Our own files are shuffled already, and in their order they replay the offline run that they came from.
        self.in_order = all(group.prompt_ids or group.completions[0].transcript for group in recorded)
        rows = (row for group in self.groups for c in group.completions for row in c.rows(group.prompt))
        if self.objective.uses_old_logprobs and any(row.sample.logprobs is None for row in rows):
            message = "%s needs old log-probs and %s has none, so they are taken from the starting model."
            log.warning(message, config.algorithm.name, config.data.rollouts)

    def collect(self, steps: range, version: int, state: State) -> Episode[list[Batch]]:
        yield from ()  # this episode needs nothing
        return [Batch(step, version, own, rollout_metrics(own)) for step in steps for own in [self._of(step)]]

    def credit(self, batch: Batch, learner: Learner) -> list[TrainSample]:
        samples = super().credit(batch, learner)
        lacking = [sample for sample in samples if sample.old_logprobs is None]
        if not (lacking and self.objective.uses_old_logprobs):
            return samples
        found = iter(learner.logprobs(lacking, reference=True))
        return [s if s.old_logprobs else dataclasses.replace(s, old_logprobs=next(found)) for s in samples]

    def _of(self, step: int) -> list[Group]:
        per_step = self.config.rollout.prompts
        chosen = problems_for(step, per_step, len(self.groups), self.config.seed)
        if self.in_order:
            positions = range(step * per_step, (step + 1) * per_step)
            chosen = [p if p < len(self.groups) else i for p, i in zip(positions, chosen, strict=True)]
        return [self.groups[index] for index in chosen]

    def _group(self, recorded: RecordedGroup) -> Group:
        ids = recorded.prompt_ids or []
        if not ids and not all(completion.transcript for completion in recorded.completions):
            ids = encode_prompt(recorded.problem, self.tokenizer, self.config.data)
        prompt, context, kept = Prompt(recorded.problem, ids), context_length(self.architecture) or 10**9, []
        for one in recorded.completions:
            rows = (completion := self._completion(one)).rows(prompt)
            for row in rows:
                self._check_ids(
                    row.prompt_ids
                    + row.sample.token_ids
                    + [max(own, default=0) for own in row.sample.candidates or ()]
                    + [max(own)[0] for own in row.sample.top_logprobs or () if own],
                    one.origin,
                )
                self._check_pictures(row.prompt_ids, recorded.problem, one.origin)
                if self.config.algorithm.score_centering and not row.sample.top_logprobs:
                    raise InputError(
                        f"{one.origin} does not record the sampler's likeliest tokens, which score centering needs. "
                        "Set algorithm.score_centering=0, or sample again with it on."
                    )
            if all(0 < len(row.sample.token_ids) <= context - len(row.prompt_ids) for row in rows):
                kept.append(completion)
        return Group(prompt, kept)

    def _completion(self, recorded: RecordedCompletion) -> Completion:
        ids, logprobs, end = recorded.token_ids, recorded.logprobs, self.tokenizer.eos_token_id
        if ids is None:
            ids, logprobs = self.tokenizer.encode(recorded.text, add_special_tokens=False), None
            if not recorded.truncated and end is not None and ids[-1:] != [end]:
                ids.append(end)
        elif recorded.transcript is None:
            self._check_ids(ids, recorded.origin, recorded.text)
        elif spans := recorded.transcript.spans:
            self._check_ids(ids, recorded.origin, "".join(text for text, _ in spans))
        correct = recorded.reward is not None and recorded.reward >= self.config.correct_at
        sample = Sample(
            ids,
            logprobs,
            bool(recorded.truncated),
            recorded.loss_mask,
            recorded.candidates,
            recorded.top_logprobs,
        )
        return Completion(sample, recorded.text, Score(recorded.reward, correct), recorded.transcript)

    def _check_pictures(self, ids: list[int], problem: Problem, origin: str) -> None:
        if not problem.images:
            return
        processor = self.tokenizer.processor
        found, needed = ids.count(processor.image_token_id), sum(map(processor.count, problem.images))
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
