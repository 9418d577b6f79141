"""Makes the lines of rollout, lesson and answer files."""

from collections.abc import Iterator
from typing import Any

from offbeat.records import Batch, Completion, Group, Row, Transcript, as_text
from offbeat.samples import Picture

# The version of a line. An older reader would ignore an episode's loss mask, and each later addition.
SINGLE_TURN_VERSION, EPISODE_VERSION, PICTURE_VERSION, CANDIDATES_VERSION, LIKELIEST_VERSION = 1, 2, 3, 4, 5


def version_of(group: Group, completion: Completion) -> int:
    """Gives the lowest version that can hold a completion."""
    needs = {
        EPISODE_VERSION: completion.transcript,
        PICTURE_VERSION: group.prompt.problem.images,
        CANDIDATES_VERSION: completion.sample.candidates,
        LIKELIEST_VERSION: completion.sample.top_logprobs,
    }
    return max((version for version, needed in needs.items() if needed), default=SINGLE_TURN_VERSION)


def _images(group: Group) -> dict[str, tuple[Picture, ...]]:
    """Gives the column that `picture_files.with_paths` fills in, if the prompt has pictures."""
    return {"images": images} if (images := group.prompt.problem.images) else {}


def _graded(group: Group, completion: Completion) -> dict[str, Any]:
    score = completion.score
    row = {
        "prompt": group.prompt.problem.prompt,
        **_images(group),
        "completion": completion.text,
        "answer": group.prompt.problem.answer,
        "reward": score.reward,
        "correct": None if score.reward is None else score.correct,
        "truncated": completion.sample.truncated,
    }
    if episode := completion.transcript:
        row |= {"prompt": episode.prompt, "messages": episode.messages}
        row |= {"turns": episode.turns, "stop_reason": episode.stop_reason}
    optional: dict[str, Any] = {
        "rewards": dict(score.parts) if len(score.parts) > 1 else None,
        "extra": dict(score.extra),
    }
    optional |= {"error": score.error, "source": group.prompt.problem.source}
    return row | {key: value for key, value in optional.items() if value}


def rollout_rows(batch: Batch) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(batch.groups):
        for completion in group.completions:
            episode = completion.transcript
            yield {
                "format_version": version_of(group, completion),
                "step": batch.step,
                "version": batch.version,
                "group": index,
                **_graded(group, completion),
                **_tokens(Row(episode.prompt_ids if episode else group.prompt.ids, completion.sample)),
                **(_episode(episode) if episode else {}),
            }


def _tokens(row: Row) -> dict[str, Any]:
    sample = row.sample
    tokens: dict[str, Any] = {
        "prompt_ids": row.prompt_ids,
        "token_ids": sample.token_ids,
        "logprobs": sample.logprobs,
    }
    tokens |= {"candidates": sample.candidates} if sample.candidates else {}
    tokens |= {"likeliest": sample.top_logprobs} if sample.top_logprobs else {}
    return tokens if sample.loss_mask is None else tokens | {"loss_mask": list(map(int, sample.loss_mask))}


def _episode(episode: Transcript) -> dict[str, Any]:
    counts = {"tool_calls": episode.calls, "tool_errors": episode.errors}
    return counts | {"spans": episode.spans, "other_rows": list(map(_tokens, episode.other_rows))}


def lesson_rows(batch: Batch) -> Iterator[dict[str, Any]]:
    for lesson in batch.lessons:
        group = batch.groups[lesson.group]
        yield {
            "step": batch.step,
            "version": batch.version,
            "group": lesson.group,
            "prompt": group.prompt.problem.prompt,
            **_images(group),
            "answer": group.prompt.problem.answer,
            "right": as_text(group.completions[lesson.right]),
            "wrong": as_text(group.completions[lesson.wrong]),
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
