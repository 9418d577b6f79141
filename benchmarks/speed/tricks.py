"""Switch one trick off at a time, from outside, so that the library needs no switches of its own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from offbeat.config import Algorithm
from offbeat.inference import engine
from offbeat.learner import Learner
from offbeat.models import linear, memory, packing, policy


@contextlib.contextmanager
def _no_shared_prompt() -> Iterator[None]:
    sample = engine.Engine.sample

    def one_by_one(self: Any, requests: Any) -> Any:
        singles = iter(
            sample(self, [dataclasses.replace(r, seeds=[seed]) for r in requests for seed in r.seeds])
        )
        return [[next(singles)[0] for _ in request.seeds] for request in requests]

    with (
        patch.object(packing, "shared_length", lambda *_: 0),
        patch.object(engine.Engine, "sample", one_by_one),
    ):
        yield


def _finished_rows_stay() -> Any:
    retire = engine._retire

    def only_together(batch: Any, runner: Any) -> None:
        if all(live.draft.done for live in batch):
            retire(batch, runner)

    def add(draft: Any, token: int, logprob: float, add: Any = engine.Draft.add) -> None:
        if not draft.done:
            add(draft, token, logprob)

    stack = contextlib.ExitStack()
    stack.enter_context(patch.object(engine, "_retire", only_together))
    stack.enter_context(patch.object(engine.Draft, "add", add))
    return stack


def _second_forward_pass() -> Any:
    step = Learner.step

    def score_first(self: Learner, targets: Any, index: int) -> Any:
        self.logprobs(targets)
        return step(self, targets, index)

    return patch.object(Learner, "step", score_first)


def _unfused_optimiser() -> Any:
    adamw = torch.optim.AdamW
    return patch.object(
        torch.optim, "AdamW", lambda *given, **options: adamw(*given, **options | {"fused": False})
    )


TRICKS: dict[str, Callable[[], Any]] = {
    "skipping groups without signal": functools.partial(patch.object, Algorithm, "regularised", True),
    "computing a prompt once": _no_shared_prompt,
    "dropping finished sequences": _finished_rows_stay,
    "old log-probs from the sampler": _second_forward_pass,
    "the output layer in chunks": functools.partial(
        patch.dict, memory.LOGITS_PER_CHUNK, cpu=2**40, cuda=2**40
    ),
    "oneDNN kernels and packed weights": functools.partial(
        patch.object, linear, "has_onednn", lambda _: False
    ),
    "keeping freed memory": functools.partial(patch.object, policy, "keep_freed_memory", lambda: None),
    "lean norms and MLPs": functools.partial(patch.object, policy, "make_lean", lambda _: None),
    "the fused optimiser": _unfused_optimiser,
}
