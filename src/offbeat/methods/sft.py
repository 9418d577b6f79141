"""Supervised fine-tuning learns given answers. Their ids are those that an episode would have had."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any

from offbeat.chat.messages import as_messages
from offbeat.chat.turns import as_trajectory
from offbeat.data import answer_text
from offbeat.data.messages import as_prompt, decoded
from offbeat.data.picture_cells import count_marks
from offbeat.data.recorded import rewarded
from offbeat.data.rows import column_name, is_blank
from offbeat.envs import Episode
from offbeat.envs.metrics import rollout_metrics
from offbeat.errors import InputError
from offbeat.inputs import Inputs
from offbeat.learner import Learner
from offbeat.methods.method import Method, State
from offbeat.methods.order import Order
from offbeat.records import Batch, Group, Message, Problem, Prompt
from offbeat.samples import TrainSample, written

log = logging.getLogger("offbeat")

_TRANSCRIPTS = ("messages", "conversations", "conversation")
_COMPLETIONS = ("completion", "response", "output", "solution")


def supervised_samples(groups: Sequence[Group]) -> list[TrainSample]:
    """Make the loss the mean −logp of the given tokens: answers of 1 and 3 tokens weigh each by 1/4."""
    segments = [segment for group in groups for one in group.trajectories for segment in one.written]
    weight = 1 / sum(segment.length for segment in segments)
    return [segment.train_sample(weight=weight, loss="nll") for segment in segments]


def held_out_loss(samples: Sequence[TrainSample], logprobs: Sequence[Sequence[float]]) -> float | None:
    """Return the mean −logp of the answers' tokens: 2 for the log-probs [−1] and [−2, −3]."""
    own = (written(row, sample.loss_mask) for sample, row in zip(samples, logprobs, strict=True))
    loss = -statistics.fmean(logprob for row in own for logprob in row)
    return loss if math.isfinite(loss) else None


class Supervised(Method):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        config, self.renderer = inputs.config, inputs.renderer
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
        self.order = Order(config, [Prompt(group.problem, []) for group in self.groups])
        self.held_out = {
            name: supervised_samples(groups)
            for name, prompts in inputs.eval.items()
            if (
                groups := [
                    group for group in map(self._group, self._good(prompts)) if group and self._fits(group)
                ]
            )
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

    def _good(self, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """Apply `data.min_reward` to held-out rows too, since a bad answer's likelihood is no measure."""
        if (least := self.config.data.min_reward) is None:
            return prompts
        kept = set(map(id, rewarded([prompt.problem for prompt in prompts], least)))
        return [prompt for prompt in prompts if id(prompt.problem) in kept]

    def _fits(self, group: Group) -> bool:
        return all(self.renderer.fits(len(segment.ids)) for segment in group.trajectories[0].segments)

    def _group(self, prompt: Prompt) -> Group | None:
        problem, messages = _prompt_and_replies(prompt.problem, self.config.data.answer_key)
        if not problem.prompt or not any(message["role"] == "assistant" for message in messages):
            return None
        if (problem.images or problem.columns.get("tool_images")) and count_marks(messages):
            raise InputError(
                f"{problem.origin} shows a picture after the first answer, but sft takes them only before it."
            )
        one = as_trajectory(
            self.renderer, problem, messages, prompt.ids if problem is prompt.problem else None
        )
        return Group(problem, [one]) if one.segments else None


def _prompt_and_replies(problem: Problem, answer_key: str | None) -> tuple[Problem, list[Message]]:
    """Splits a row at the first turn to learn. In `messages` that is the assistant's first after the user's."""
    cells = {column_name(name): cell for name, cell in problem.columns.items() if not is_blank(cell)}
    logged = next((as_prompt(cells[name], problem.origin) for name in _TRANSCRIPTS if name in cells), "")
    asked, given = as_messages(problem.prompt), _given_replies(problem, cells, answer_key)
    if isinstance(logged, str) or not logged or (answer_key and isinstance(problem.prompt, str)):
        return _split(problem, [*asked, *given], len(asked))
    if logged[0]["role"] == "assistant" != asked[0]["role"]:  # our rollouts hold only what follows the prompt
        return problem, logged
    # The prompt is the start of these messages, with any template applied.
    has_system, logs_system = asked[0]["role"] == "system", logged[0]["role"] == "system"
    rest = logged[len(asked) - has_system + logs_system :]
    if given and not any(message["role"] == "assistant" for message in rest):
        return _split(problem, [*asked, *given], len(asked))
    whole = [*logged[: logs_system and not has_system], *asked, *rest]
    return _split(problem, whole, next((at for at, one in enumerate(whole) if one["role"] == "user"), 0))


def _given_replies(problem: Problem, cells: dict[str, Any], answer_key: str | None) -> list[Message]:
    given = None if answer_key else next((cells[name] for name in _COMPLETIONS if name in cells), None)
    listed = decoded(given)
    if (
        isinstance(listed, list)
        and listed
        and isinstance(listed[0], dict)
        and listed[0].keys() & {"role", "from"}
    ):
        return as_messages(as_prompt(listed, problem.origin))
    text = (
        given if isinstance(given, str) else answer_text(given) or problem.answer_as_written or problem.answer
    )
    return [{"role": "assistant", "content": text}] if text else []


def _split(problem: Problem, whole: list[Message], start: int) -> tuple[Problem, list[Message]]:
    """Gives the messages from the first assistant turn at or after `start`, and a problem of those before."""
    first = next((at for at in range(start, len(whole)) if whole[at]["role"] == "assistant"), len(whole))
    if whole[:first] != as_messages(problem.prompt):
        problem = dataclasses.replace(problem, prompt=whole[:first])
    return problem, whole[first:]
