"""Our own engine does continuous batching over a paged cache, with no padding and no finished sequence."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from offbeat.config import SamplerSettings
from offbeat.inference.blocks import BLOCK
from offbeat.inference.packed import copied_bytes
from offbeat.inference.runner import ModelRunner
from offbeat.inference.sampling import halved, reached_stop, sample_tokens, sample_truncated, top_logprobs
from offbeat.inference.scheduler import MAX_ROWS, Scheduler, Step
from offbeat.models import LanguageModel, retry_smaller
from offbeat.models.grammars import Matcher, keep_allowed
from offbeat.models.hardware import upload
from offbeat.models.memory import LOGITS_PER_CHUNK, cache_bytes, count_weights, kv_bytes_per_token
from offbeat.models.recurrent_layers import state_bytes
from offbeat.models.vision import PromptPictures, Vision
from offbeat.samples import Request, Sample, TopLogprobs


@dataclasses.dataclass
class _Drawn:
    """These are one step's tokens, one for each sequence. What few requests ask for is kept by that index."""

    tokens: np.ndarray
    logprobs: np.ndarray
    candidates: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    top_logprobs: dict[int, TopLogprobs] = dataclasses.field(default_factory=dict)


class PagedEngine:
    tuned = True

    def __init__(
        self, model: LanguageModel, settings: SamplerSettings, on_tokens: Callable[[int], None]
    ) -> None:
        self.model, self.settings, self.on_tokens = model, settings, on_tokens
        self.runner = ModelRunner(model, settings.speed)
        self.scheduler = self._new_scheduler()
        # After memory runs out, smaller limits hold for some wakes: twice as many each time that it happens again.
        self._cramped_wakes, self._patience = 0, 1
        self._refused = math.inf  # the fewest blocks that the cache has failed to get since it woke
        self._ends = np.array(list(model.end_tokens), np.int32)
        self._samples: dict[int, dict[int, Sample]] = {}  # of unfinished requests, by key and seed
        self._by_rule = False  # whether any of those may have a truncation or a grammar, or want top_logprobs
        self._pictures: dict[int, PromptPictures] = {}  # of their prompts, if the data has pictures

    def _new_scheduler(self) -> Scheduler:
        model, counts = self.model, count_weights(self.model)
        budget = cache_bytes(model.settings, self.settings, counts)
        if self.runner.compiled:  # merged and joined weights may take two thirds of an automatic cache's room
            room = cache_bytes(model.settings, dataclasses.replace(self.settings, cache_gib=None), counts)
            left, given = room - copied_bytes(model), self.settings.cache_gib
            self.runner.copies = left >= (budget if given else room / 3)
            budget = left if self.runner.copies and not given else budget
        state = state_bytes(model.architecture)
        slots = min(max(budget // (2 * state), 1), MAX_ROWS) if state else 0  # in up to half of the cache
        block = BLOCK * max(kv_bytes_per_token(model.architecture, model.dtype), 1)
        return Scheduler(max(budget - slots * state, 0) // block, slots)

    def _wake(self) -> None:
        """Size the empty cache again, since what else takes the memory may have come or gone."""
        self._cramped_wakes, self._refused = self._cramped_wakes - 1, math.inf
        if self._cramped_wakes == 0 or (self._cramped_wakes < 0 and self.model.device.type == "cuda"):
            self.scheduler = self._new_scheduler()

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.sleep()
        self.model.load_weights(weights)

    def sleep(self) -> None:
        self.scheduler.forget_cache()
        self.runner.release()

    def close(self) -> None:
        self.sleep()

    def add(self, key: int, request: Request) -> None:
        if not (self._samples or self.scheduler.blocks.size):
            self._wake()
        if self.model.vision:  # the cache must tell pictures apart, though their placeholders are the same
            self._pictures[key] = self.model.vision.locate(request)
            request = dataclasses.replace(request, prompt_ids=self._pictures[key].keys)
        has_rule = request.truncation or request.top_logprobs or request.grammar
        self._by_rule = bool(has_rule or (self._by_rule and self._samples))
        self.scheduler.add(key, request)
        self._samples[key] = {}

    def drawn(self, key: int) -> list[int]:
        table = self.scheduler.table
        for row, branch in table.branches.items():
            if any((one.key, one.index) == (key, 0) for one in branch.sequences):
                return table.ids[row, len(branch.request.prompt_ids) : table.length[row]].tolist()
        return []

    def abort(self, key: int) -> None:
        self.scheduler.abort(key)
        self._samples.pop(key, None)
        self._pictures.pop(key, None)

    def interrupt(self) -> dict[int, list[Sample]]:
        self.scheduler.forget_cache()  # after which every branch waits
        found, self._samples, self._pictures = self._samples, {}, {}
        for branch in self.scheduler.take_waiting():
            for sequence in branch.sequences:
                found[sequence.key][sequence.index] = branch.sample(truncated=True)
        return {key: [sample for _, sample in sorted(samples.items())] for key, samples in found.items()}

    def step(self) -> dict[int, list[Sample]]:
        if not self._samples:
            return {}
        rows, drawn = retry_smaller(self._next_tokens, self._shrink)
        table, (rows, places) = self.scheduler.table, self.scheduler.part(rows, drawn.tokens)
        for row, place in zip(rows.tolist(), places.tolist(), strict=True) if self._by_rule else ():
            if place in drawn.candidates:
                table.branches[row].candidates.append(drawn.candidates[place])
            if place in drawn.top_logprobs:
                table.branches[row].top_logprobs.append(drawn.top_logprobs[place])
        at = rows, table.length[rows]
        table.ids[at], table.logprobs[at] = drawn.tokens[places], drawn.logprobs[places]
        table.length[rows] += 1
        finished = self._retire(rows, drawn.tokens[places])
        self.on_tokens(len(drawn.tokens))
        return finished

    @torch.inference_mode()
    def _next_tokens(self) -> tuple[np.ndarray, _Drawn]:
        """Run one pass, and draw a token for each sequence of the rows that it has brought up to date."""
        scheduler, table = self.scheduler, self.scheduler.table
        step, rows = scheduler.schedule()
        if self.model.vision:
            step = self._with_pictures(self.model.vision, step, rows)
        states = self.runner.forward(step, scheduler.blocks.size, scheduler.most_blocks)
        ready = np.flatnonzero(table.computed[rows] == table.length[rows])
        sources = np.repeat(ready, table.size[rows[ready]])  # for each sequence, its row's place in the step
        chunks, uniforms = self._logits(states, sources), table.next_uniforms(rows[ready])
        if self._by_rule:
            return rows[ready], self._draw_by_rule(chunks, rows[sources], uniforms)
        drawn = sample_tokens(chunks, table.temperature[rows[sources]], uniforms, self.runner.fused)
        return rows[ready], _Drawn(*drawn)

    def _logits(self, states: Tensor, sources: np.ndarray) -> Iterator[Tensor]:
        """Yield the logits of `states[sources]` in chunks. A repeated state passes the output layer once."""
        size = max(LOGITS_PER_CHUNK[states.device.type] // self.model.architecture.vocab_size, 1)
        for at in range(0, len(sources), size):
            distinct, repeats = upload(
                states.device, *np.unique(sources[at : at + size], return_inverse=True)
            )
            if len(distinct) == len(repeats):
                yield self.model.logits(states[distinct])
            else:
                yield self.model.logits(states[distinct]).index_select(0, repeats)

    def _draw_by_rule(self, chunks: Iterable[Tensor], rows: np.ndarray, uniforms: np.ndarray) -> _Drawn:
        """Draw for each rule's sequences apart, since requests with different ones can share a step."""
        table = self.scheduler.table
        requests, temperatures = (
            (table.branches[row].request for row in rows.tolist()),
            table.temperature[rows],
        )
        rules = [(request.truncation, request.top_logprobs, bool(request.grammar)) for request in requests]
        drawn, end = _Drawn(np.zeros_like(rows), np.zeros_like(uniforms)), 0
        for logits in chunks:
            start, end = end, end + len(logits)
            for rule, count, masked in dict.fromkeys(rules[start:end]):
                at = np.array([index for index in range(start, end) if rules[index] == (rule, count, masked)])
                own, settings = logits[(at - start).tolist()], (temperatures[at], uniforms[at])
                if masked:
                    masks = {row: self._allowed(row) for row in set(rows[at].tolist())}
                    own = keep_allowed(own, [masks[row] for row in rows[at].tolist()])
                if count:
                    tops = top_logprobs(own, temperatures[at], count, rule)
                    drawn.top_logprobs.update(zip(at.tolist(), tops, strict=True))
                if rule is None:
                    fused = self.runner.fused and not masked  # the kernels expect finite logits
                    drawn.tokens[at], drawn.logprobs[at] = sample_tokens([own], *settings, fused)
                else:
                    drawn.tokens[at], drawn.logprobs[at], found = sample_truncated(own, *settings, rule)
                    drawn.candidates.update(zip(at.tolist(), found, strict=False))
        return drawn

    def _allowed(self, row: int) -> bytes:
        table = self.scheduler.table
        branch = table.branches[row]
        branch.matcher = branch.matcher or Matcher(self.model, str(branch.request.grammar))
        return branch.matcher.allowed(table.ids[row, branch.request.start : table.length[row]])

    def _with_pictures(self, vision: Vision, step: Step, rows: np.ndarray) -> Step:
        prompts = [
            self._pictures[self.scheduler.table.branches[row].sequences[0].key] for row in rows.tolist()
        ]
        owners = np.repeat(np.arange(len(rows)), step.counts)
        return dataclasses.replace(
            step, pictures=vision.for_tuned_pass(prompts, owners, step.ids, step.positions)
        )

    def _retire(self, rows: np.ndarray, tokens: np.ndarray) -> dict[int, list[Sample]]:
        table, finished = self.scheduler.table, {}
        ended = (tokens[:, None] == self._ends).any(1)
        for index in np.flatnonzero(table.has_stop[rows] & ~ended):
            row, request = rows[index], table.branches[rows[index]].request
            drawn = table.ids[row, request.start : table.length[row]]
            ended[index] = reached_stop(self.model.tokenizer, drawn, request.stop)
        for index in np.flatnonzero(ended | (table.length[rows] == table.limit[rows])):
            branch = self.scheduler.retire(int(rows[index]))
            for sequence in branch.sequences:
                samples = self._samples[sequence.key]
                samples[sequence.index] = branch.sample(truncated=not ended[index])
                if len(samples) == len(sequence.request.seeds):
                    del self._samples[sequence.key]
                    self._pictures.pop(sequence.key, None)
                    finished[sequence.key] = [sample for _, sample in sorted(samples.items())]
        return finished

    def _shrink(self) -> None:
        """Halve the cache if most of what it asked for was a reserve, and otherwise the batch."""
        scheduler, blocks, asked = self.scheduler, self.scheduler.blocks, self.runner.cache.asked - 1
        if 2 * blocks.size < asked < self._refused:  # one long sequence may ask for as much again
            blocks.capacity, self._refused = asked // 2, asked
            message = "Out of memory while sampling; halving the cache to %d tokens."
            logging.getLogger("offbeat").warning(message, BLOCK * blocks.capacity)
        else:
            scheduler.max_rows = halved(int(scheduler.table.size.sum()))
            scheduler.max_prefill = max(scheduler.max_prefill // 2, BLOCK)
            blocks.capacity = blocks.size
            scheduler.slots.capacity = min(scheduler.slots.capacity, scheduler.max_rows)
        if self._cramped_wakes <= 0:
            self._cramped_wakes, self._patience = self._patience, 2 * self._patience
        self.sleep()
