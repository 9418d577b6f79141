"""offbeat does off-policy reinforcement learning for language models. These seven names are its whole interface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offbeat.api import Config, Run, evaluate, generate, load, resume, train

__all__ = ["Config", "Run", "evaluate", "generate", "load", "resume", "train"]


def __getattr__(name: str) -> Any:
    # On first use, so that the command can answer `--help` without loading any of it.
    if name in __all__:
        return getattr(importlib.import_module("offbeat.api"), name)
    raise AttributeError(f"module 'offbeat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
