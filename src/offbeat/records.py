"""Defines the records that travel between the parts, in the order that a step makes them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offbeat.samples import Picture, Request, Sample  # noqa: F401

Message = dict[str, Any]  # {"role": ..., "content": ...}
IMAGE_MARK = "<image>"  # in the text of a problem that has pictures, this stands where the next one goes
STOP_REASONS = ("answered", "done", "max_turns", "max_tokens", "turn_tokens", "error")
LARGEST_REWARD = 1e12  # in size; the square of a much larger gradient overflows float32


@dataclass(frozen=True, slots=True)
class Problem:
    """A problem is one row of a data set, before any chat template."""

    prompt: str | list[Message]
    answer: str | None = None  # the gold answer
    columns: Mapping[str, Any] = field(default_factory=dict)  # the raw row, for users' rewards
    origin: str = ""  # such as "train.jsonl line 7", for messages
    tools: list[dict[str, Any]] | None = None  # JSON schemas of the functions that may be called
    answer_as_written: str | None = None  # the cell, such as "9 (apples)" where the gold is "9"
    source: str | None = None  # its name in `data.mix`
    images: tuple[Picture, ...] = ()  # in the order that the prompt shows them
    accepted: tuple[str, ...] = ()  # the answers of a cell that lists several


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt is a problem as the model sees it."""

    problem: Problem
    ids: list[int]


@dataclass(frozen=True, slots=True)
class Row:
    """A row is one unbroken sequence, in which each token was sampled after exactly those before it."""

    prompt_ids: list[int]
    sample: Sample


@dataclass(frozen=True, slots=True)
class Transcript:
    """A transcript is what an episode of several turns adds to a completion, whose sample is its first row."""

    prompt: str | list[Message]  # with what `reset` added
    prompt_ids: list[int]
    messages: list[Message]  # those after the prompt
    stop_reason: str
    turns: int
    calls: int = 0
    errors: int = 0  # calls that were answered with an error
    other_rows: list[Row] = field(default_factory=list)
    seed: int = 0  # of the state that it started from
    spans: list[tuple[str, bool]] = field(
        default_factory=list
    )  # the first row's text, and if the model wrote it


@dataclass(frozen=True, slots=True)
class Outcome:
    """An outcome is what rewards may know of an episode of several turns."""

    messages: list[Message]
    token_ids: list[int]  # all that followed the prompt
    source: str  # the name under which `reward` is logged: "gym", "agent" or the environment's class
    reward: float | None = None  # its own
    is_final: bool = False  # no other reward is asked
    failure: str | None = None  # why it broke or was cut off, so that no reward is asked
    environment: Any = None
    prompt_ids: list[int] = field(default_factory=list)  # of its first turn
    turns: int = 0  # with none, the model had no part in a failure
    limit: str | None = None  # the key under `rollout` that ended it before its own code gave a verdict
    final_text: str | None = None  # what an agent returned, which is also the last of `messages`


@dataclass(frozen=True, slots=True)
class Attempt:
    """An attempt is what a reward looks at. Of an episode of several turns, the text and ids are the last turn's."""

    problem: Problem
    text: str
    token_ids: list[int] = field(default_factory=list)
    outcome: Outcome | None = None
    prompt_ids: list[int] = field(default_factory=list)  # all that the model saw before the text


@dataclass(frozen=True, slots=True)
class Score:
    """A score is what the rewards said of one attempt. None means no reward, which is not 0."""

    reward: float | None  # the weighted sum
    correct: bool = False  # the first reward reached `correct_at`
    parts: Mapping[str, float | None] = field(default_factory=dict)  # each reward by name, unweighted
    extra: Mapping[str, Any] = field(default_factory=dict)  # what a user's function logged about it
    error: str | None = None  # why a reward failed
    failed: tuple[str, ...] = ()  # the parts that gave no verdict because of what the model wrote


@dataclass(frozen=True, slots=True)
class Completion:
    sample: Sample
    text: str
    score: Score
    transcript: Transcript | None = None

    @property
    def length(self) -> int:
        others = self.transcript.other_rows if self.transcript else ()
        return self.sample.length + sum(row.sample.length for row in others)

    def rows(self, prompt: Prompt) -> list[Row]:
        """List the sequences to learn from. An episode that broke before its first turn has none."""
        if self.transcript is None:
            return [Row(prompt.ids, self.sample)]
        rows = [Row(self.transcript.prompt_ids, self.sample), *self.transcript.other_rows]
        return [row for row in rows if row.sample.length]


def as_text(completion: Completion) -> str:
    return messages_as_text(completion.transcript.messages) if completion.transcript else completion.text


def messages_as_text(messages: Sequence[Message]) -> str:
    """Write messages out for a reader, with a line such as "Tool: 42" for each text and call."""
    lines = []
    for message in messages:
        calls = [
            json.dumps(call.get("function", call), ensure_ascii=False)
            for call in message.get("tool_calls", ())
        ]
        texts = [message.get("reasoning_content"), message["content"]]
        lines += [f"{message['role'].title()}: {text}" for text in texts if text]
        lines += [f"Assistant calls: {call}" for call in calls]
    return "\n".join(lines)


@dataclass(frozen=True, slots=True)
class Group:
    """A group is one prompt's completions."""

    prompt: Prompt
    completions: list[Completion]

    @property
    def rewards(self) -> list[float | None]:
        return [completion.score.reward for completion in self.completions]

    @property
    def has_signal(self) -> bool:
        return len(set(self.rewards) - {None}) > 1


@dataclass(frozen=True, slots=True)
class Batch:
    """A batch is everything that one step learns from."""

    step: int
    version: int  # of the weights that sampled it
    groups: list[Group]
    metrics: dict[str, Any] = field(default_factory=dict)  # measured while it was made
    extras: dict[str, Any] = field(default_factory=dict)  # plain JSON that its method needs again at its step
