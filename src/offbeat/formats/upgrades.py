"""Turns what earlier releases stored into today's forms, as it is read. tests/stored has a sample of each.

Rollout lines of versions 1 to 5 need nothing, since each has some of the columns of version 6. Nor do the tensor
files of those checkpoints, whose layouts are all still written.
"""

import contextlib
import re
from collections.abc import Callable, Container, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

Plain = dict[str, Any]

# Earlier runs stored other defaults for these keys, so a sweep takes up such a run whatever they are.
CHANGED_DEFAULTS = ("speed.cuda_graphs", "speed.varlen_attention", "data.version")


# A run with `data.version` 1 hashed and split its rows as that release read them: with their nulls, and by `message`.
reading_as_released = ContextVar("reading_as_released", default=False)


@contextlib.contextmanager
def as_released() -> Iterator[None]:
    token = reading_as_released.set(True)
    try:
        yield
    finally:
        reading_as_released.reset(token)


def message(item: Plain, text_of: Callable[[Any], str]) -> Plain:
    """Read a message as the first release did, which left its calls and most roles as they were."""
    item = {"role": item["from"], "content": item["value"]} if {"from", "value"} <= item.keys() else item
    role = {"human": "user", "gpt": "assistant"}.get(role := str(item["role"]).lower(), role)
    return {key: cell for key, cell in item.items() if cell is not None} | {
        "role": role,
        "content": text_of(item.get("content")),
    }


def config(stored: Plain) -> Plain:
    """A run stores every key of its config, so one that is absent came with a later release."""
    data = stored.get("data")
    return stored | {"data": {"version": 1} | data} if isinstance(data, dict) else stored


def state_file(checkpoint: Path, version: int) -> Path:
    """Name the file of a method's state. Version 5 kept the same counts under another name."""
    return checkpoint / ("order.json" if version == 5 else "state.json")


def tensor_name(name: str, stored: Container[str]) -> str:
    """Find a tensor in a checkpoint. The first release trained some vision models in their text-only class."""
    return name if name in stored else re.sub(r"\b(language|text)_model\.", "", name, count=1)


def batch(line: Plain) -> Plain:
    """Before version 6, a waiting batch was the trainer's records field by field, with MEL's among them."""
    if line.get("format_version", 1) >= 6:
        return line
    seconds = {"sampling_seconds": line["seconds"], "lesson_seconds": line["mel_seconds"]}
    groups = [
        {"source": None, "images": []}
        | (problem := group["prompt"]["problem"])
        | {"rollouts": [_rollout(problem, group["prompt"]["ids"], one) for one in group["completions"]]}
        for group in line["groups"]
    ]
    return line | {"format_version": 6, "groups": groups, "extras": seconds | {"lessons": line["lessons"]}}


def _rollout(problem: Plain, prompt_ids: list[int], completion: Plain) -> Plain:
    score, episode = completion["score"], completion.get("transcript") or {}
    line = {"prompt": problem["prompt"], "answer": problem["answer"], "completion": completion["text"]}
    line |= _tokens(prompt_ids, completion["sample"]) | score | {"rewards": score["parts"]}
    if episode:
        line |= episode | {"tool_calls": episode["calls"], "tool_errors": episode["errors"]}
        line["other_rows"] = [_tokens(row["prompt_ids"], row["sample"]) for row in episode["other_rows"]]
    return {key: cell for key, cell in line.items() if key != "error" or cell}


def _tokens(prompt_ids: list[int], sample: Plain) -> Plain:
    tokens = {key: cell for key, cell in sample.items() if cell is not None or key == "logprobs"}
    masked = {"loss_mask": list(map(int, tokens["loss_mask"]))} if "loss_mask" in tokens else {}
    return tokens | masked | {"prompt_ids": prompt_ids}


def hashed_episode(line: Plain) -> str:
    """Write a rollout's episode as the text that a run's `data_hash` has always covered, so that old runs resume."""

    def mask(tokens: Plain) -> list[bool]:
        return list(map(bool, tokens["loss_mask"]))

    others = ", ".join(
        f"Row(prompt_ids={row['prompt_ids']}, sample=Sample(token_ids={row['token_ids']}, "
        f"logprobs={row['logprobs']}, truncated=False, loss_mask={mask(row)}, "
        f"candidates={row.get('candidates')}, likeliest={row.get('likeliest')}))"
        for row in line["other_rows"]
    )
    return (
        f"({mask(line)}, Transcript(prompt={line['prompt']!r}, prompt_ids={line['prompt_ids']}, "
        f"messages={line['messages']}, stop_reason={line['stop_reason']!r}, turns={line['turns']}, "
        f"calls={line['tool_calls']}, errors={line['tool_errors']}, other_rows=[{others}], seed=0, "
        f"spans={line['spans']}))"
    )
