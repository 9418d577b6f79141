"""One timed job, and what both trainers share when they run it."""

import dataclasses
import json
import resource
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offbeat.cli.demo import QUICKSTART
from offbeat.config import Config, load_config


@dataclass(frozen=True)
class Case:
    side: str = "ours"  # or "trl"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data: str = ""
    prompts: int = 4
    max_tokens: int = 96
    sync_interval: int = 1
    steps: int = 1
    reward: str = "hash"  # or "math"
    full_length: bool = False  # ignore end tokens, so that every completion has `max_tokens`
    lr: float = 1e-6
    target_accuracy: float | None = None  # run the quickstart instead, until it gets there
    give_up_after: float | None = None  # seconds of training
    options: dict[str, Any] = field(default_factory=dict)  # TRL's arguments, or our config keys
    without: str | None = None  # one of our tricks
    trial: int = 0  # tells repeats of one case apart

    def but(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)

    def config(self) -> Config:
        """Our config for the case. TRL's side takes its prompts, their order and its sizes from here too."""
        own = self.options if self.side == "ours" else {}
        if self.target_accuracy is not None:
            return load_config(QUICKSTART, {"optim.lr": self.lr, "steps": self.steps, "data.eval": {}}, own)
        settings = {
            "model": self.model,
            "data": {"train": {"path": "openai/gsm8k", "name": "main"} if self.data == "hub" else self.data},
            "reward": text_hash if self.reward == "hash" else self.reward,
            "algorithm": {"name": "grpo", "std": "sample", "std_eps": 1e-4},
            "schedule": {"sync_interval": self.sync_interval},
            "rollout": {"prompts": self.prompts, "group_size": 8, "max_tokens": self.max_tokens},
            "optim": {"lr": self.lr},
            "steps": self.steps,
        }
        return load_config(settings, own)


def text_hash(completions: list[str], **columns: Any) -> list[float]:
    """Gives every group a signal, so that nothing can be skipped."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def peak_gib() -> float:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def serve(measure: Callable[[Case], dict[str, Any]]) -> None:
    """Each case has a process to itself, so that its peak memory is its own."""
    case, result_file = Case(**json.loads(sys.argv[1])), Path(sys.argv[2])
    result_file.write_text(json.dumps(measure(case)))
