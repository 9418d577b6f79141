"""Makes the lines of rollout, lesson and answer files."""

from collections.abc import Iterator
from typing import Any

from offbeat.records import Batch, Completion, Group
from offbeat.runs.run import FORMAT_VERSION


def _graded(group: Group, completion: Completion) -> dict[str, Any]:
    score = completion.score
    row = {
        "prompt": group.prompt.problem.prompt,
        "completion": completion.text,
        "answer": group.prompt.problem.answer,
        "reward": score.reward,
        "correct": None if score.reward is None else score.correct,
        "truncated": completion.sample.truncated,
    }
    optional = {"rewards": dict(score.parts) if len(score.parts) > 1 else None, "extra": dict(score.extra)}
    return row | {key: value for key, value in (optional | {"error": score.error}).items() if value}


def rollout_rows(batch: Batch) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(batch.groups):
        for completion in group.completions:
            yield {
                "format_version": FORMAT_VERSION,
                "step": batch.step,
                "version": batch.version,
                "group": index,
                **_graded(group, completion),
                "prompt_ids": group.prompt.ids,
                "token_ids": completion.sample.token_ids,
                "logprobs": completion.sample.logprobs,
            }


def lesson_rows(batch: Batch) -> Iterator[dict[str, Any]]:
    for lesson in batch.lessons:
        group = batch.groups[lesson.group]
        yield {
            "step": batch.step,
            "version": batch.version,
            "group": lesson.group,
            "prompt": group.prompt.problem.prompt,
            "answer": group.prompt.problem.answer,
            "right": group.completions[lesson.right].text,
            "wrong": group.completions[lesson.wrong].text,
            "lesson": lesson.text,
            "leaks": lesson.leaks,
            "replay": lesson.replay,
            "replay_correct": lesson.replay_correct,
            "control_correct": lesson.control_correct,
            "verdict": lesson.verdict,
        }


def answer_rows(groups: list[Group], greedy: bool) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(groups):
        for completion in group.completions:
            row = {"problem": index, "greedy": greedy, **_graded(group, completion)}
            yield row | {"correct": completion.score.correct} if completion.score.error else row
