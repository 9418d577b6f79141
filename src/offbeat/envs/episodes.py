"""An episode is a generator. It yields what it needs, is sent the answer, and returns its result:

    samples = yield Generate(request)
    scores, logged = yield Grade(trajectories, step)
    in_time = yield Wait(future, seconds)
    value = yield from call(caller, name, function)
    results = yield [episode, episode]
    results = yield Race([episode, episode], pool)

`runner.py` answers these for many episodes side by side.
"""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from offbeat.config import Config
from offbeat.records import Trajectory
from offbeat.samples import Picture, Request, Truncation
from offbeat.usercode import Caller

T = TypeVar("T")


@dataclass(frozen=True)
class Sampling:
    """This says how tokens are drawn, and every request is made from one. Temperature 0 is greedy."""

    max_tokens: int
    temperature: float
    stop: tuple[str, ...] = ()
    truncation: Truncation | None = None
    top_logprobs: int = 0
    grammar: str | None = None

    @classmethod
    def of(cls, config: Config, **changes: Any) -> Self:
        """Gives the settings of the `rollout` section, with any changes."""
        own = {
            key: getattr(config.rollout, key) for key in ("max_tokens", "temperature", "stop", "truncation")
        }
        return cls(**own | changes)

    def request(
        self, ids: list[int], images: tuple[Picture, ...], seeds: list[int], cache_key: int | None = None
    ) -> Request:
        return Request(ids, seeds, images=images, cache_key=cache_key, **vars(self))


@dataclass(frozen=True)
class Generate:
    """Asks for samples. Once `cancelled` is set the request is dropped, and the answer is no samples."""

    request: Request
    engine: str = "policy"
    cancelled: threading.Event | None = None
    on_drawn: Callable[[list[int]], None] | None = None  # hears of the tokens so far, after each step


@dataclass(frozen=True)
class Wait:
    """Asks whether a user's call, or other work, ended within a time. Other episodes go on meanwhile."""

    future: Future[Any]
    seconds: float | None = None


@dataclass(frozen=True)
class Grade:
    """Asks for a group's scores. A quick reward gets all that is asked for one step in a single call."""

    trajectories: list[Trajectory]
    step: int
    evaluating: bool = False
    ahead: bool = False  # only has the rewards that read environments called now, so that those can be closed
    seed: int = 0  # of the group's first episode, which names the group


@dataclass(frozen=True)
class Race:
    """Adds episodes to a pool, and asks for as many results: those of the pool's first episodes to end.

    Those who ask in one pool are answered in turn, so each may get the results of others' episodes. That takes
    `overlapping.py`. A runner that waits for every episode anyway gives each its own.
    """

    episodes: list[Any]
    pool: int


Episode = Generator[Generate | Grade | Wait | Race | list[Any], Any, T]


def call(caller: Caller, name: str, function: Callable[[], Any]) -> Episode[Any]:
    """Returns what a user's plain or async function returns, or raises `CallFailed`."""
    yield Wait(made := caller.submit(name, function))
    return made.value()
