"""Distillation has a frozen teacher score each token that the student wrote.

The loss adds `teacher.weight` · (log teacher − log student) to that token's advantage. On fresh samples, the
expected gradient is that of KL(student ‖ teacher).
"""

import itertools
import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.chat.dialects import is_learned
from offbeat.chat.messages import as_messages
from offbeat.chat.renderer import Renderer
from offbeat.chat.turns import as_segments, turns
from offbeat.config import ModelSettings
from offbeat.config.parts import FrozenModel
from offbeat.errors import InputError, RunError
from offbeat.inputs import Inputs
from offbeat.inputs.reading import load_renderer
from offbeat.learner import Learner
from offbeat.methods.policy_gradient import PolicyGradient
from offbeat.models import load_architecture
from offbeat.records import Batch, Group, Segment, Trajectory, turns_of
from offbeat.samples import TrainSample, written

log = logging.getLogger("offbeat")

_SURE = math.log(0.9)  # where the teacher gives one end token this much, its others can add little


def teacher_kl(scored: Sequence[tuple[TrainSample, list[float]]]) -> float | None:
    """Estimate KL(student ‖ teacher) per token, as the mean of r · (logp − teacher) over the sampled tokens."""
    terms = [
        math.exp(min(logp - old, 20)) * (logp - teacher)
        for sample, row in scored
        if sample.teacher_logprobs
        for logp, old, teacher in written(
            list(zip(row, sample.old_logprobs or row, sample.teacher_logprobs, strict=True)), sample.loss_mask
        )
    ]
    return kl if terms and math.isfinite(kl := statistics.fmean(terms)) else None


class Distillation(PolicyGradient):
    """This adds a teacher to a policy gradient, or to any subclass of one that follows it among a class's bases."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        teacher = self.config.teacher
        assert teacher
        self.objective.loss = replace(self.objective.loss, teacher_weight=teacher.weight)
        options = {k: v for k, v in self.config.data.chat_template_kwargs.items() if k != "chat_template"}
        settings = replace(ModelSettings.of(self.config), chat_template_kwargs=options).frozen(
            str(teacher.model)
        )
        self.student = inputs.renderer
        self.teacher = load_renderer(settings, replace(self.config.data, chat_template_kwargs=options))
        self.vocab_size = load_architecture(settings).vocab_size
        self.same_format = _chat_format(self.teacher) == _chat_format(self.student)
        self._refuse_what_it_cannot_read()
        self.server, self._warned = None, False
        if hosted := teacher.server():
            from offbeat.methods.vllm_teacher import VllmTeacher

            self.server = VllmTeacher(hosted, self.teacher.tokenizer)
            if room := self.server.served.max_model_len:
                self.teacher.context = room - 1  # it draws a token too
        else:
            self.models = {**self.models, "teacher": FrozenModel(str(teacher.model), samples=False)}
        if not self.teacher.fits(self.config.rollout.max_tokens + 1):
            raise InputError(
                f"The teacher can read {self.teacher.context:,} tokens, which leaves a prompt no room. "
                "Lower rollout.max_tokens."
            )

    def learns_from(self, group: Group) -> bool:
        return any(one.written for one in group.trajectories)

    def credit(self, batch: Batch, learner: Learner) -> list[TrainSample]:
        self._teach([one for group in batch.groups for one in group.trajectories], learner)
        return super().credit(batch, learner)

    def measure(
        self,
        batch: Batch,
        scored: Sequence[tuple[TrainSample, list[float]]],
        learner: Learner,
        seconds: float,
    ) -> dict[str, Any]:
        return super().measure(batch, scored, learner, seconds) | {"teacher_kl": teacher_kl(scored)}

    def _teach(self, trajectories: list[Trajectory], learner: Learner) -> None:
        """Give the teacher's log-probs to each segment that lacks them. It is frozen, so they serve for ever."""
        todo = [
            (one, at, shown)
            for one in {id(one): one for one in trajectories}.values()
            for at, segment in enumerate(one.segments)
            if segment.length and not segment.teacher_logprobs and (shown := self._shown(one, segment))
        ]
        own = [x for one, at, _ in todo for x in written(one.segments[at].token_ids, one.segments[at].mask)]
        found = iter(self._score([segment for *_, shown in todo for segment in shown], own, learner))
        for one, at, _ in todo:
            values = [next(found) if is_own else 0.0 for is_own in one.segments[at].mask]
            one.segments[at] = replace(one.segments[at], teacher_logprobs=values)
            one.token_texts = one.token_texts or self.student.token_texts(one.first.token_ids)

    def _score(self, shown: list[Segment], own: list[int], learner: Learner) -> list[float]:
        """Score the student's tokens, end to end. An end token gets the teacher's chance of stopping on any."""
        places = [(one, at) for one in shown for at, is_own in enumerate(one.mask) if is_own]
        values = self._logprobs(shown, learner)
        other_ends = [
            (index, Segment(one.prompt_ids + one.token_ids[:at], [end]))
            for index, (one, at) in enumerate(places)
            if own[index] in self.student.end_tokens and values[index] < _SURE
            for end in sorted(self.teacher.end_tokens - {one.token_ids[at]})
        ]
        more = self._logprobs([segment for _, segment in other_ends], learner)
        for (index, _), value in zip(other_ends, more, strict=True):
            values[index] = min(float(np.logaddexp(values[index], value)), 0.0)
        return values

    def _logprobs(self, shown: list[Segment], learner: Learner) -> list[float]:
        if not shown:
            return []
        temperature = self.config.rollout.temperature
        samples = [
            TrainSample(one.prompt_ids, one.token_ids, loss_mask=one.loss_mask, temperature=temperature)
            for one in shown
        ]
        rows = self.server.logprobs(samples) if self.server else learner.frozen_logprobs(samples, "teacher")
        values = [x for one, row in zip(shown, rows, strict=True) for x in written(row, one.loss_mask)]
        if not all(map(math.isfinite, values)):
            raise RunError("The teacher's log-probs are not finite. Check its weights, or try dtype=float32.")
        return values

    def _shown(self, one: Trajectory, segment: Segment) -> list[Segment]:
        """Give the sequences in which the teacher reads a segment's own tokens, or none if it cannot."""
        if segment.images:
            raise InputError(f"{one.problem.origin} has a picture, but a teacher is shown only text.")
        shown = [segment] if self.same_format else self._retold(one, segment)
        if shown and all(self.teacher.fits(len(x.ids)) and max(x.ids) < self.vocab_size for x in shown):
            return shown
        if not self._warned:
            self._warned = True
            log.warning(
                "The teacher cannot read an episode of %s, which is too long for it or cannot be put in its "
                "format. Such episodes get no advantage from it.",
                one.problem.origin,
            )
        return []

    def _retold(self, one: Trajectory, segment: Segment) -> list[Segment]:
        """Put a segment's turns, token for token, into the teacher's own template with its own end token."""
        if segment.conversation:
            whole, tools = segment.conversation["messages"], segment.conversation["tools"]
            start = next(at for at, x in enumerate(whole) if x["role"] == "assistant" and is_learned(x, ""))
            problem, messages = replace(one.problem, prompt=whole[:start], tools=tools), whole[start:]
        else:
            problem, messages = one.problem, one.messages or [{"role": "assistant", "content": one.text}]
        own = [segment.token_ids[turn.start : turn.end] for turn in turns_of([segment])]
        if len(own) != sum(x["role"] == "assistant" and is_learned(x, "") for x in messages):
            return []
        # A token that would stop only the teacher must not earn the student what stopping earns.
        ends, eos = self.student.end_tokens, self.student.tokenizer.eos_token_id
        swap = dict.fromkeys(self.teacher.end_tokens - ends if eos is not None else (), eos)
        bodies = [[swap.get(x, x) for x in (ids[:-1] if ids[-1] in ends else ids)] for ids in own]
        if one.env:
            problem = replace(problem, prompt=as_messages(problem.prompt))
        examples = [x for x in turns(self.teacher, problem, messages, sampled=bodies) if x.learned]
        pairs = zip(examples, own, strict=True)  # a turn that was cut off has no end token to score
        return as_segments(x._replace(target=(x.target + ids[-1:])[: len(ids)]) for x, ids in pairs)

    def _refuse_what_it_cannot_read(self) -> None:
        config, theirs = self.config, self.teacher.tokenizer.get_vocab()
        ours = self.student.tokenizer.get_vocab().items()
        if differing := [
            (at, text) for text, at in ours if theirs.get(text) != at and at not in self.student.end_tokens
        ]:
            at, text = min(differing)
            raise InputError(
                f"The teacher's tokens differ from those of {config.model}, in {len(differing):,} places such as "
                f"token {at}, {text!r}, so it cannot score them. To learn from its text, run `offbeat sample` with "
                "the teacher as the model, and train on that file with algorithm=sft."
            )
        problems = itertools.chain(self.inputs.data.train, (group.problem for group in self.inputs.recorded))
        if shown := next((problem for problem in problems if problem.images), None):
            raise InputError(f"{shown.origin} has a picture, but a teacher is shown only text.")
        if config.data.rendered and not self.same_format:
            raise InputError(
                "With data.rendered the teacher would read the student's template, and its own differs. "
                "Remove data.rendered, and give the prompts as text or messages."
            )
        if config.teacher and config.teacher.base_url and config.rollout.temperature != 1:
            raise InputError("A vLLM server scores only at temperature 1. Set rollout.temperature=1.")


def _chat_format(renderer: Renderer) -> tuple[Any, ...]:
    """Give all that decides which ids stand around a model's turns."""
    tokenizer, template = renderer.tokenizer, renderer.template
    own = template.data.chat_template_kwargs.get("chat_template") or tokenizer.chat_template
    return own, tokenizer.bos_token_id, tokenizer.eos_token_id, template.adds_start
