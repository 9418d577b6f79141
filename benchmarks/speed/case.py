"""Describes one timed job."""

import dataclasses
import json
import resource
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offbeat.config import Config, load_config
from offbeat.samples import Request

GROUP = 8  # completions for each prompt
WAIT = 0.5  # seconds that the slow reward takes for each group

Result = dict[str, Any]


@dataclass(frozen=True)
class Case:
    side: str = "ours"  # or "trl" or "episodes"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: str = "float32"  # TRL's is among its options
    data: str | list[dict[str, str]] = ""
    prompts: int = 4
    max_tokens: int = 96
    sync_interval: int = 1
    steps: int = 1
    reward: str = "hash"  # or "constant", "waiting" or "math"
    full_length: bool = False  # End tokens are ignored, so that every completion has `max_tokens`.
    options: dict[str, Any] = field(default_factory=dict)  # TRL's arguments, or our config keys
    prompt_ids: list[list[int]] | None = None  # With these, only the decoding steps are timed.
    kernels: bool = True
    recipe: str | None = None  # It takes the place of the data, the reward, the method and the sizes.
    changes: dict[str, Any] = field(default_factory=dict)  # to the recipe's keys

    def but(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)

    def config(self) -> Config:
        """Build our config. TRL's side takes its prompts, their order and its sizes from here too."""
        if self.recipe:
            fixed = {"dtype": self.dtype, "steps": self.steps, "schedule.sync_interval": self.sync_interval}
            return load_config(self.recipe, fixed, self.changes, {"data.eval": {}, "data.holdout": 0})
        rewards = {"hash": text_hash, "constant": constant, "waiting": waiting}
        settings = {
            "model": self.model,
            "dtype": self.dtype,
            "data": {"train": {"path": "openai/gsm8k", "name": "main"} if self.data == "hub" else self.data},
            "reward": rewards.get(self.reward, self.reward),
            "algorithm": {"name": "grpo", "std": "sample", "std_eps": 1e-4},
            "schedule": {"sync_interval": self.sync_interval},
            "rollout": {"prompts": self.prompts, "group_size": GROUP, "max_tokens": self.max_tokens},
            "optim": {"lr": 1e-6},
            "steps": self.steps,
        }
        return load_config(settings, {} if self.side == "trl" else self.options)

    def requests(self) -> list[Request]:
        """At this temperature no two completions agree, so every one has a row of its own."""
        return [
            Request(ids, list(range(i * GROUP, (i + 1) * GROUP)), self.max_tokens, 100.0)
            for i, ids in enumerate(self.prompt_ids)
        ]


def text_hash(completions: list[str], **columns: Any) -> list[float]:
    """Give every group a signal, so that nothing can be skipped."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def constant(completions: list[str], **columns: Any) -> list[float]:
    """Give no group a signal, so that the learner has nothing to do."""
    return [0.0] * len(completions)


def waiting(completions: list[str], **columns: Any) -> list[float]:
    time.sleep(WAIT * len(completions) / GROUP)
    return constant(completions)


def peak_gib() -> float:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def serve(train: Callable[[Case], Result], decode: Callable[[Case], Result] | None = None) -> None:
    """Measure the case on stdin, and write the result to the file that the command line names."""
    case = Case(**json.load(sys.stdin))
    Path(sys.argv[1]).write_text(json.dumps((decode if case.prompt_ids else train)(case)))
