"""Defines what a sampler offers, be it our engine, the plain one, vLLM, or a group of remote workers."""

from collections.abc import Sequence
from typing import Any, Protocol

from offbeat.samples import Request, Sample


class Sampler(Protocol):
    """A sampler works on many requests at once, a step at a time, and takes new ones between any two steps."""

    tuned: bool  # False on the plain path

    def load_weights(self, weights: Any) -> None:
        """Take what the learner's `weights` gave, and forget all that older weights computed."""

    def add(self, key: int, request: Request) -> None:
        """Take a request, which may come between any two steps."""

    def step(self) -> dict[int, list[Sample]]:
        """Advance all requests, and return those that have finished, with one sample for each seed."""

    def drawn(self, key: int) -> list[int]:
        """Give the tokens that an unfinished request's first seed has so far, or as many of them as are known."""

    def abort(self, key: int) -> None:
        """Drop an unfinished request and free its cache. No step will return it."""

    def interrupt(self) -> dict[int, list[Sample]]:
        """End every request now, and give what each has drawn. Those that have drawn nothing may be left out.

        A sample that is truncated short of its `max_tokens` is unfinished, and `Request.after` continues it.
        """

    def sleep(self) -> None:
        """Forget the cache, and give back until the next step whatever memory a learner could use."""

    def close(self) -> None:
        """Give back everything that the sampler holds. It cannot be used again."""


def generate(sampler: Sampler, requests: Sequence[Request]) -> list[list[Sample]]:
    """Run requests to their end on an idle sampler, which is left idle even if that is interrupted."""
    finished: dict[int, list[Sample]] = {}
    try:
        for key, request in enumerate(requests):
            sampler.add(key, request)
        while len(finished) < len(requests):
            finished |= sampler.step()
    except BaseException:
        for key in set(range(len(requests))) - finished.keys():
            sampler.abort(key)
        raise
    return [finished[key] for key in range(len(requests))]
