"""The tuned sampler: continuous batching with no padding, no finished sequence and one cache per prompt."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offbeat.errors import RunError
from offbeat.inference.cache import Extent
from offbeat.inference.drawing import Draft, extend
from offbeat.inference.graphs import GraphRunner
from offbeat.inference.runner import Runner
from offbeat.models import Policy, is_out_of_memory, kv_bytes_per_token
from offbeat.models.memory import LOGITS_PER_CHUNK
from offbeat.records import Request, Sample

log = logging.getLogger("offbeat")


class _Live(NamedTuple):
    """A completion in the batch. Its index in the batch is its row in the cache."""

    draft: Draft
    slot: int  # where its prompt is cached
    seat: int  # its place among that prompt's completions


class Engine:
    def __init__(
        self, policy: Policy, cache_bytes: int, on_tokens: Callable[[int], None], graphs: bool = False
    ) -> None:
        self.policy = policy
        self.on_tokens = on_tokens
        self.cache_tokens = cache_bytes // kv_bytes_per_token(policy.architecture, policy.dtype)
        self.max_rows = 2048
        self.runner_type = GraphRunner if graphs else Runner

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        while requests:
            extent = self._extent(requests)
            try:
                with self.policy.frozen():
                    return self._run(requests, self.runner_type(self.policy, extent))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if extent.rows == 1:
                raise RunError("Out of memory while sampling one completion. Lower rollout.max_tokens.")
            self.max_rows = extent.rows // 2
            log.warning("Out of memory while sampling; halving the batch to %d sequences.", self.max_rows)
        return []

    def _extent(self, requests: Sequence[Request]) -> Extent:
        """The largest cache that the budget allows and the requests can fill."""
        prompt_length = max(len(request.prompt_ids) for request in requests)
        length = max(request.max_tokens for request in requests)
        group = max(len(request.seeds) for request in requests)
        rows = min(sum(len(request.seeds) for request in requests), self.max_rows)
        while True:
            seats = min(group, rows)
            # Stragglers keep their prompts' slots, so a full batch needs more slots than full groups would.
            slots = min(len(requests) * -(-group // seats), rows, 2 * rows // seats)
            extent = Extent(slots, prompt_length, seats, rows, length)
            if extent.tokens <= self.cache_tokens or rows == 1:
                return extent
            rows = max(min(rows - 1, rows * self.cache_tokens // extent.tokens), 1)

    def _run(self, requests: Sequence[Request], runner: Runner) -> list[list[Sample]]:
        seats = runner.cache.extent.seats
        drafts = [[Draft(request, seed, self.policy) for seed in request.seeds] for request in requests]
        waiting = deque(group[i : i + seats] for group in drafts for i in range(0, len(group), seats))
        batch: list[_Live] = []
        while waiting or batch:
            states = [runner.decode(_table(batch))] if batch else []
            if admitted := _admit(waiting, batch, runner.cache.extent):
                prompts = [group[0].request.prompt_ids for group in admitted.values()]
                sizes = torch.tensor([len(group) for group in admitted.values()], device=self.policy.device)
                states.append(runner.prefill(prompts, list(admitted)).repeat_interleave(sizes, 0))
                batch += [_Live(d, slot, seat) for slot, g in admitted.items() for seat, d in enumerate(g)]
            self._extend(batch, torch.cat(states))
            self.on_tokens(len(batch))
            _retire(batch, runner)
        return [[draft.sample() for draft in group] for group in drafts]

    def _extend(self, batch: list[_Live], states: Tensor) -> None:
        rows = max(LOGITS_PER_CHUNK[states.device.type] // self.policy.architecture.vocab_size, 1)
        for start in range(0, len(batch), rows):
            drafts = [live.draft for live in batch[start : start + rows]]
            extend(drafts, self.policy.logits(states[start : start + rows]))


def _admit(waiting: deque[list[Draft]], batch: list[_Live], extent: Extent) -> dict[int, list[Draft]]:
    """Take waiting groups while there is room, each with a free slot for its prompt."""
    admitted: dict[int, list[Draft]] = {}
    room = extent.rows - len(batch)
    # Reading prompts is a pass of its own, so wait until it is worth one.
    if room >= extent.rows // 8:
        for slot in sorted(set(range(extent.slots)) - {live.slot for live in batch}):
            if not waiting or len(waiting[0]) > room:
                break
            admitted[slot] = waiting.popleft()
            room -= len(admitted[slot])
    return admitted


def _table(batch: list[_Live]) -> np.ndarray:
    return np.array(
        [(d.token_ids[-1], len(d.token_ids) - 1, len(d.request.prompt_ids), *place) for d, *place in batch]
    ).T


def _retire(batch: list[_Live], runner: Runner) -> None:
    """Drop finished completions. The last rows fill their places, so that the live cache stays one block."""
    live = [row for row, entry in enumerate(batch) if not entry.draft.done]
    holes = sorted(set(range(len(live))) - set(live))
    movers = live[len(live) - len(holes) :]
    if holes:
        length = max(len(batch[row].draft.token_ids) for row in movers)
        runner.cache.move_rows(torch.tensor(movers), torch.tensor(holes), length)
    for hole, mover in zip(holes, movers, strict=True):
        batch[hole] = batch[mover]
    del batch[len(live) :]
