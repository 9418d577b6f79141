"""Supervised fine-tuning learns given answers. Their ids are those that an episode would have had."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any

from offbeat.chat.messages import as_messages
from offbeat.config import ModelSettings
from offbeat.data import answer_text, encode_prompt
from offbeat.data.messages import as_prompt
from offbeat.data.picture_cells import count_marks
from offbeat.data.rows import column_name, is_blank
from offbeat.errors import InputError
from offbeat.inputs import Inputs
from offbeat.learner import Learner
from offbeat.methods.method import Method, State
from offbeat.methods.order import Order
from offbeat.models.loading import load_end_tokens
from offbeat.records import Batch, Completion, Group, Message, Problem, Prompt, Score, Transcript
from offbeat.rollouts.agents.chat import Chat
from offbeat.rollouts.agents.trajectory import OpenRow
from offbeat.rollouts.metrics import rollout_metrics
from offbeat.rollouts.runner import Episode
from offbeat.samples import Sample, TrainSample, written

log = logging.getLogger("offbeat")

_TRANSCRIPTS = ("messages", "conversations", "conversation")
_COMPLETIONS = ("completion", "response", "output", "solution")


def supervised_samples(groups: Sequence[Group]) -> list[TrainSample]:
    """Make the loss the mean −logp of the given tokens: answers of 1 and 3 tokens weigh each by 1/4."""
    rows = [(row, g.prompt.problem.images) for g in groups for c in g.completions for row in c.rows(g.prompt)]
    weight = 1 / sum(row.sample.length for row, _ in rows)
    return [
        TrainSample(
            row.prompt_ids, s.token_ids, weight=weight, loss="nll", loss_mask=s.loss_mask, images=images
        )
        for row, images in rows
        for s in [row.sample]
    ]


def held_out_loss(samples: Sequence[TrainSample], logprobs: Sequence[Sequence[float]]) -> float | None:
    """Return the mean −logp of the answers' tokens: 2 for the log-probs [−1] and [−2, −3]."""
    own = (written(row, sample.loss_mask) for sample, row in zip(samples, logprobs, strict=True))
    loss = -statistics.fmean(logprob for row in own for logprob in row)
    return loss if math.isfinite(loss) else None


class Supervised(Method):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        config = inputs.config
        self.chat = Chat(
            inputs.codec, config.data, load_end_tokens(ModelSettings.of(config), inputs.codec.tokenizer)
        )
        self.groups: list[Group] = []
        left_out: dict[str, list[Problem]] = {
            "have no answer to learn": [],
            "do not fit the model's context": [],
        }
        for prompt in inputs.train:
            group = self._group(prompt)
            if group and self._fits(group):
                self.groups.append(group)
            else:
                list(left_out.values())[group is not None].append(prompt.problem)
        for reason, problems in left_out.items():
            if problems and not self.groups:
                raise InputError(
                    f"sft: the rows {reason} (first: {problems[0].origin}). Each needs `messages` that end with "
                    "the assistant's turn, or a prompt with a `completion` or an answer."
                )
            if problems:
                log.warning(
                    "Left out %d rows that %s; the first is %s.", len(problems), reason, problems[0].origin
                )
        self.order = Order(config, [group.prompt for group in self.groups])
        self.held_out = {
            name: supervised_samples(groups)
            for name, prompts in inputs.eval.items()
            if (groups := [group for group in map(self._group, prompts) if group and self._fits(group)])
        }

    def collect(self, steps: range, version: int, state: State) -> Episode[list[Batch]]:
        yield from ()  # this episode needs nothing
        chosen = {step: [self.groups[index] for index in self.order.of_step(step)] for step in steps}
        return [Batch(step, version, groups, rollout_metrics(groups)) for step, groups in chosen.items()]

    def credit(self, batch: Batch, learner: Learner) -> list[TrainSample]:
        return supervised_samples(batch.groups)

    def evaluate(self, learner: Learner) -> dict[str, Any]:
        return {
            f"eval/{name}/loss": held_out_loss(samples, learner.logprobs(samples))
            for name, samples in self.held_out.items()
        }

    def _fits(self, group: Group) -> bool:
        return self.chat.codec.fits(len(group.prompt.ids) + len(group.completions[0].sample.token_ids))

    def _group(self, prompt: Prompt) -> Group | None:
        problem, messages = _prompt_and_replies(prompt.problem, self.config.data.answer_key)
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if turns[:1] != [0] or not problem.prompt:
            return None
        if problem.images and count_marks(messages):
            raise InputError(
                f"{problem.origin} shows a picture after the first answer, but sft takes them only before it."
            )
        unchanged = problem is prompt.problem and prompt.ids
        row = OpenRow(
            prompt.ids if unchanged else encode_prompt(problem, self.chat.codec.tokenizer, self.config.data)
        )
        for turn, following in zip(turns, [*turns[1:], None], strict=True):
            so_far = (
                dataclasses.replace(problem, prompt=[*as_messages(problem.prompt), *messages[:turn]])
                if turn
                else problem
            )
            between = messages[turn + 1 : following]
            ids = self.chat.as_turn(so_far, messages[turn], between)
            row.extend(ids, [0.0] * len(ids))
            if following is not None and between:
                row.extend(self.chat.between(ids[-1], between))
        transcript = (
            Transcript(problem.prompt, row.prompt_ids, messages, "answered", len(turns))
            if len(turns) > 1
            else None
        )
        sample = Sample(row.token_ids, None, False, row.loss_mask if transcript else None)
        completion = Completion(sample, messages[turns[-1]]["content"], Score(None), transcript)
        return Group(Prompt(problem, row.prompt_ids), [completion])


def _prompt_and_replies(problem: Problem, answer_key: str | None) -> tuple[Problem, list[Message]]:
    """Split a row at the first turn to learn. In `messages` that is the assistant's first."""
    cells = {column_name(name): cell for name, cell in problem.columns.items() if not is_blank(cell)}
    whole = next((as_prompt(cells[name], problem.origin) for name in _TRANSCRIPTS if name in cells), "")
    if isinstance(whole, list) and isinstance(problem.prompt, list) and whole[-1]["role"] == "assistant":
        whole = [*problem.prompt, whole[-1]]  # the prompt has any template applied
        roles = [message["role"] for message in whole]
        first = roles.index("assistant", roles.index("user") if "user" in roles else 0)
        return dataclasses.replace(problem, prompt=whole[:first]), whole[first:]
    given = None if answer_key else next((cells[name] for name in _COMPLETIONS if name in cells), None)
    if isinstance(given, list) and isinstance(given[0], dict) and "role" in given[0]:
        return problem, as_messages(as_prompt(given, problem.origin))
    text = (
        given if isinstance(given, str) else answer_text(given) or problem.answer_as_written or problem.answer
    )
    return problem, [{"role": "assistant", "content": text}] if text else []
