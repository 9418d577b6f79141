"""Our own engine does continuous batching over a paged cache, with no padding and no finished sequence."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from offbeat.config import SamplerSettings
from offbeat.inference.blocks import BLOCK
from offbeat.inference.runner import ModelRunner
from offbeat.inference.sampling import halved, reached_stop, sample_tokens, sample_truncated, top_logprobs
from offbeat.inference.scheduler import MAX_ROWS, Scheduler, Step
from offbeat.models import LanguageModel, retry_smaller
from offbeat.models.hardware import upload
from offbeat.models.memory import LOGITS_PER_CHUNK, cache_bytes, count_weights, kv_bytes_per_token
from offbeat.models.recurrent_layers import state_bytes
from offbeat.models.vision import PromptPictures, Vision
from offbeat.samples import Request, Sample, TopLogprobs


@dataclasses.dataclass
class _Drawn:
    """These are one step's tokens. What few requests ask for is kept by row."""

    tokens: np.ndarray
    logprobs: np.ndarray
    candidates: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    top_logprobs: dict[int, TopLogprobs] = dataclasses.field(default_factory=dict)


class PagedEngine:
    tuned = True

    def __init__(
        self, model: LanguageModel, settings: SamplerSettings, on_tokens: Callable[[int], None]
    ) -> None:
        self.model, self.on_tokens = model, on_tokens
        budget = cache_bytes(model.settings, settings, count_weights(model))
        state = state_bytes(model.architecture)
        slots = min(max(budget // (2 * state), 1), MAX_ROWS) if state else 0  # in up to half of the cache
        block = BLOCK * max(kv_bytes_per_token(model.architecture, model.dtype), 1)
        self.scheduler = Scheduler(max(budget - slots * state, 0) // block, slots)
        self.runner = ModelRunner(model, settings.speed)
        self._ends = np.array(list(model.end_tokens), np.int32)
        self._samples: dict[int, dict[int, Sample]] = {}  # of unfinished requests, by key and seed
        self._by_rule = False  # whether any of those may have a truncation, or ask for the likeliest tokens
        self._pictures: dict[int, PromptPictures] = {}  # of their prompts, if the data has pictures

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.sleep()
        self.model.load_weights(weights)

    def sleep(self) -> None:
        self.scheduler.forget_cache()
        self.runner.release()

    def close(self) -> None:
        self.sleep()

    def add(self, key: int, request: Request) -> None:
        if self.model.vision:  # the cache must tell pictures apart, though their placeholders are the same
            self._pictures[key] = self.model.vision.locate(request)
            request = dataclasses.replace(request, prompt_ids=self._pictures[key].keys)
        self._by_rule = bool(request.truncation or request.top_logprobs or (self._by_rule and self._samples))
        self.scheduler.add(key, request)
        self._samples[key] = {}

    def drawn(self, key: int) -> list[int]:
        table = self.scheduler.table
        for row, sequence in table.sequences.items():
            if (sequence.key, sequence.index) == (key, 0):
                return table.ids[row, len(sequence.request.prompt_ids) : table.length[row]].tolist()
        return []

    def abort(self, key: int) -> None:
        self.scheduler.abort(key)
        self._samples.pop(key, None)
        self._pictures.pop(key, None)

    def step(self) -> dict[int, list[Sample]]:
        if not self._samples:
            return {}
        rows, drawn = retry_smaller(self._next_tokens, self._shrink)
        table = self.scheduler.table
        for row, own in drawn.candidates.items():
            table.sequences[row].candidates.append(own)
        for row, top in drawn.top_logprobs.items():
            table.sequences[row].top_logprobs.append(top)
        at = rows, table.length[rows]
        table.ids[at], table.logprobs[at] = drawn.tokens, drawn.logprobs
        table.length[rows] += 1
        finished = self._retire(rows, drawn.tokens)
        self.on_tokens(len(rows))
        return finished

    @torch.inference_mode()
    def _next_tokens(self) -> tuple[np.ndarray, _Drawn]:
        """Run one pass, and draw a token for each sequence that it has brought up to date."""
        scheduler, table = self.scheduler, self.scheduler.table
        step, rows = scheduler.schedule()
        if self.model.vision:
            step = self._with_pictures(self.model.vision, step, rows)
        states = self.runner.forward(step, scheduler.blocks.size, scheduler.most_blocks)
        ready = np.flatnonzero(table.computed[rows] == table.length[rows])
        sources, targets = [ready], [rows[ready]]
        for index in ready[table.has_forks[rows[ready]]]:  # a prompt's last state serves all its seeds
            targets.append(np.array(scheduler.fork(rows[index])))
            sources.append(np.full(len(targets[-1]), index))
        rows, (places,) = np.concatenate(targets), upload(states.device, np.concatenate(sources))
        size = max(LOGITS_PER_CHUNK[states.device.type] // self.model.architecture.vocab_size, 1)
        chunks = (self.model.logits(states[places[at : at + size]]) for at in range(0, len(rows), size))
        temperatures, uniforms = table.temperature[rows], table.uniforms[rows, table.length[rows]]
        if self._by_rule:
            return rows, self._draw_by_rule(chunks, rows, temperatures, uniforms)
        return rows, _Drawn(*sample_tokens(chunks, temperatures, uniforms, self.runner.fused))

    def _draw_by_rule(
        self, chunks: Iterable[Tensor], rows: np.ndarray, temperatures: np.ndarray, uniforms: np.ndarray
    ) -> _Drawn:
        """Draw for each rule's rows apart, since requests with different ones can share a step."""
        requests = (self.scheduler.table.sequences[row].request for row in rows.tolist())
        rules = [(request.truncation, request.top_logprobs) for request in requests]
        drawn, end = _Drawn(np.zeros_like(rows), np.zeros_like(uniforms)), 0
        for logits in chunks:
            start, end = end, end + len(logits)
            for rule, count in dict.fromkeys(rules[start:end]):
                at = np.array([index for index in range(start, end) if rules[index] == (rule, count)])
                own, settings = logits[(at - start).tolist()], (temperatures[at], uniforms[at])
                if count:
                    tops = top_logprobs(own, temperatures[at], count, rule)
                    drawn.top_logprobs.update(zip(rows[at].tolist(), tops, strict=True))
                if rule is None:
                    drawn.tokens[at], drawn.logprobs[at] = sample_tokens([own], *settings, self.runner.fused)
                else:
                    drawn.tokens[at], drawn.logprobs[at], found = sample_truncated(own, *settings, rule)
                    drawn.candidates.update(zip(rows[at].tolist(), found, strict=False))
        return drawn

    def _with_pictures(self, vision: Vision, step: Step, rows: np.ndarray) -> Step:
        prompts = [self._pictures[self.scheduler.table.sequences[row].key] for row in rows.tolist()]
        owners = np.repeat(np.arange(len(rows)), step.counts)
        return dataclasses.replace(
            step, pictures=vision.for_tuned_pass(prompts, owners, step.ids, step.positions)
        )

    def _retire(self, rows: np.ndarray, tokens: np.ndarray) -> dict[int, list[Sample]]:
        table, finished = self.scheduler.table, {}
        ended = (tokens[:, None] == self._ends).any(1)
        for index in np.flatnonzero(table.has_stop[rows] & ~ended):
            row, request = rows[index], table.sequences[rows[index]].request
            drawn = table.ids[row, len(request.prompt_ids) : table.length[row]]
            ended[index] = reached_stop(self.model.tokenizer, drawn, request.stop)
        for index in np.flatnonzero(ended | (table.length[rows] == table.limit[rows])):
            sequence = self.scheduler.retire(int(rows[index]))
            samples = self._samples[sequence.key]
            samples[sequence.index] = Sample(
                sequence.token_ids,
                sequence.logprobs,
                not ended[index],
                candidates=sequence.candidates or None,
                top_logprobs=sequence.top_logprobs or None,
            )
            if len(samples) == len(sequence.request.seeds):
                self._pictures.pop(sequence.key, None)
                finished[sequence.key] = [
                    sample for _, sample in sorted(self._samples.pop(sequence.key).items())
                ]
        return finished

    def _shrink(self) -> None:
        scheduler = self.scheduler
        scheduler.max_rows = halved(sum(1 + len(one.forks) for one in scheduler.table.sequences.values()))
        scheduler.max_prefill = max(scheduler.max_prefill // 2, BLOCK)
        scheduler.blocks.capacity = scheduler.blocks.size
        scheduler.slots.capacity = min(scheduler.slots.capacity, scheduler.max_rows)
        self.sleep()
