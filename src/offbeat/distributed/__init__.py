"""Ray workers that wrap the same `Sampler` and `Learner` as one process, driven by the same loop.

The driver, which is the process that the user starts, keeps the data, the rewards and the run folder. Workers
are sent all that they need, so they share no folder with it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from offbeat.algorithms import Method
from offbeat.config import Config
from offbeat.distributed.session import connected
from offbeat.distributed.team import Team
from offbeat.trainer.workers import Workers

__all__ = ["start_cluster"]


@contextlib.contextmanager
def start_cluster(
    config: Config,
    tokenizer: Any,
    method: Method,
    on_tokens: Callable[[int], None],
    on_pass: Callable[[], None],
) -> Iterator[Workers]:
    with connected(config), contextlib.closing(Team(config)) as team:
        team.start(tokenizer, method, on_tokens, on_pass)
        yield team
