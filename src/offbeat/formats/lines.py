"""Defines the lines of rollout and answer files, and turns completions into them and back."""

from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict

from offbeat.records import Batch, Completion, Group, Message, Problem, Row, Score, Transcript
from offbeat.samples import Sample, TopLogprobs

VERSION = 6  # of a rollout's line, and of a waiting batch's


class Tokens(TypedDict):
    """These columns hold one unbroken sequence."""

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float] | None
    loss_mask: NotRequired[list[int]]
    candidates: NotRequired[list[list[int]]]
    likeliest: NotRequired[list[TopLogprobs]]


class Graded(TypedDict):
    """These columns say what was asked, answered and earned. An episode of several turns has `messages`."""

    prompt: str | list[Message]
    completion: str
    answer: str | None
    reward: float | None
    correct: bool | None
    truncated: bool
    messages: NotRequired[list[Message]]
    turns: NotRequired[int]
    stop_reason: NotRequired[str]
    rewards: NotRequired[dict[str, float | None]]
    extra: NotRequired[dict[str, Any]]
    error: NotRequired[str]
    source: NotRequired[str]


class Rollout(Graded, Tokens):
    """A rollout is all that is needed to learn from a completion. An episode's first sequence is in its own columns."""

    tool_calls: NotRequired[int]
    tool_errors: NotRequired[int]
    spans: NotRequired[list[tuple[str, bool]]]
    other_rows: NotRequired[list[Tokens]]


def images_of(problem: Problem) -> dict[str, Any]:
    """Give the column whose pictures `picture_files.with_paths` turns into paths, if the problem has any."""
    return {"images": problem.images} if problem.images else {}


def _present(**columns: Any) -> Any:
    return {name: cell for name, cell in columns.items() if cell}


def _graded(problem: Problem, completion: Completion) -> Graded:
    score, episode = completion.score, completion.transcript
    line = Graded(
        prompt=episode.prompt if episode else problem.prompt,
        completion=completion.text,
        answer=problem.answer,
        reward=score.reward,
        correct=None if score.reward is None else score.correct,
        truncated=completion.sample.truncated,
    )
    if episode:
        line |= {"messages": episode.messages, "turns": episode.turns, "stop_reason": episode.stop_reason}
    parts = len(score.parts) > 1 and dict(score.parts)
    return line | _present(rewards=parts, extra=dict(score.extra), error=score.error, source=problem.source)


def _tokens(row: Row) -> Tokens:
    sample = row.sample
    line = Tokens(prompt_ids=row.prompt_ids, token_ids=sample.token_ids, logprobs=sample.logprobs)
    if sample.loss_mask is not None:
        line["loss_mask"] = list(map(int, sample.loss_mask))
    return line | _present(candidates=sample.candidates, likeliest=sample.top_logprobs)


def to_rollout(group: Group, completion: Completion) -> Rollout:
    episode = completion.transcript
    first = Row(episode.prompt_ids if episode else group.prompt.ids, completion.sample)
    line: Rollout = {**_graded(group.prompt.problem, completion), **_tokens(first)}
    if episode:
        line |= {"tool_calls": episode.calls, "tool_errors": episode.errors, "spans": episode.spans}
        line["other_rows"] = list(map(_tokens, episode.other_rows))
    return line


def _row(line: Tokens, truncated: bool = False) -> Row:
    mask = list(map(bool, line["loss_mask"])) if "loss_mask" in line else None
    recorded = line.get("candidates"), line.get("likeliest")
    return Row(line["prompt_ids"], Sample(line["token_ids"], line["logprobs"], truncated, mask, *recorded))


def from_rollout(line: Rollout) -> Completion:
    parts, extra = line.get("rewards", {}), line.get("extra", {})
    score, episode = Score(line["reward"], bool(line["correct"]), parts, extra, line.get("error")), None
    if "messages" in line:
        told = line["prompt"], line["prompt_ids"], line["messages"], line["stop_reason"], line["turns"]
        others = list(map(_row, line["other_rows"]))
        episode = Transcript(*told, line["tool_calls"], line["tool_errors"], others, spans=line["spans"])
    return Completion(_row(line, line["truncated"]).sample, line["completion"], score, episode)


def rollout_lines(batch: Batch) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(batch.groups):
        place = {"format_version": VERSION, "step": batch.step, "version": batch.version, "group": index}
        for completion in group.completions:
            yield {**place, **to_rollout(group, completion), **images_of(group.prompt.problem)}


def answer_lines(groups: list[Group], greedy: bool) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(groups):
        for completion in group.completions:
            problem, score = group.prompt.problem, completion.score
            line = {"problem": index, "greedy": greedy, **_graded(problem, completion), **images_of(problem)}
            yield line | {"correct": score.correct} if score.error else line
