"""The plain engine is the model's own `generate`, one prompt at a time, with only the draw replaced."""

import dataclasses
import inspect
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
import transformers
from torch import Tensor

from offbeat.inference.sampling import (
    halved,
    reached_stop,
    sample_tokens,
    sample_truncated,
    top_logprobs,
    uniforms_of,
)
from offbeat.models import LanguageModel, retry_smaller
from offbeat.models.architectures import has_stray_window
from offbeat.models.grammars import Matcher, keep_allowed
from offbeat.models.vision import plain_inputs
from offbeat.samples import Request, Sample, TopLogprobs


def _settings(request: Request) -> Request:
    return dataclasses.replace(request, seeds=[], cache_key=None)


def _whole_cache(model: LanguageModel) -> dict[str, transformers.Cache]:
    """Where it matters, give `generate` a cache that drops nothing, so that masks alone set the window."""
    name = "cache" if "cache" in inspect.signature(model.module.forward).parameters else "past_key_values"
    return {name: transformers.DynamicCache()} if has_stray_window(model.architecture) else {}


class PlainEngine:
    tuned = False

    def __init__(self, model: LanguageModel, on_tokens: Callable[[int], None]) -> None:
        self.model, self.on_tokens, self.load_weights = model, on_tokens, model.load_weights
        self._waiting: deque[tuple[int, Request]] = deque()
        # The model's own sampling defaults, such as a repetition penalty, must not touch the logits.
        model.module.generation_config = transformers.GenerationConfig()

    def add(self, key: int, request: Request) -> None:
        self._waiting.append((key, request))

    def drawn(self, key: int) -> list[int]:
        return []  # a request runs whole within one step

    def abort(self, key: int) -> None:
        self._waiting = deque(entry for entry in self._waiting if entry[0] != key)

    def interrupt(self) -> dict[int, list[Sample]]:
        self._waiting.clear()
        return {}

    def sleep(self) -> None:
        """Nothing is kept between steps."""

    def close(self) -> None:
        """Its memory goes with the object."""

    def step(self) -> dict[int, list[Sample]]:
        """Run the oldest request to its end, together with those that differ from it only in their seeds."""
        if not self._waiting:
            return {}
        request = self._waiting[0][1]
        alike = {key: other.seeds for key, other in self._waiting if _settings(other) == _settings(request)}
        self._waiting = deque(entry for entry in self._waiting if entry[0] not in alike)
        seeds = [seed for own in alike.values() for seed in own]
        size = len(seeds)

        def in_batches() -> list[Sample]:
            return [
                s for i in range(0, len(seeds), size) for s in self._generate(request, seeds[i : i + size])
            ]

        def shrink() -> None:
            nonlocal size
            size = halved(size)

        in_turn = iter(retry_smaller(in_batches, shrink))
        return {key: [next(in_turn) for _ in own] for key, own in alike.items()}

    def _generate(self, request: Request, seeds: list[int]) -> list[Sample]:
        model, prompt_length = self.model, len(request.prompt_ids)
        uniforms = np.stack([uniforms_of(seed, request.max_tokens, request.resumed) for seed in seeds])
        tokens, logprobs = np.zeros_like(uniforms, np.int64), np.zeros_like(uniforms)
        lengths, ended = np.zeros(len(seeds), int), np.zeros(len(seeds), bool)
        candidates: list[list[list[int]]] = [[] for _ in seeds]
        tops: list[list[TopLogprobs]] = [[] for _ in seeds]
        matchers = [Matcher(model, request.grammar) for _ in seeds] if request.grammar else []

        def so_far(row: np.integer, count: int) -> list[int]:
            return request.prompt_ids[request.start :] + tokens[row, :count].tolist()

        def force_our_draw(ids: Tensor, logits: Tensor) -> Tensor:
            live, at = np.flatnonzero(~ended), ids.shape[1] - prompt_length
            temperatures = np.full(len(live), request.temperature, np.float32)
            own, settings = logits[live].float(), (temperatures, uniforms[live, at])
            if matchers:
                own = keep_allowed(own, [matchers[row].allowed(so_far(row, at)) for row in live])
            if count := request.top_logprobs:
                for row, top in zip(
                    live, top_logprobs(own, temperatures, count, request.truncation), strict=True
                ):
                    tops[row].append(top)
            if request.truncation:
                tokens[live, at], logprobs[live, at], found = sample_truncated(
                    own, *settings, request.truncation
                )
                for row, kept in zip(live, found, strict=False):
                    candidates[row].append(kept)
            else:
                tokens[live, at], logprobs[live, at] = sample_tokens([own], *settings, fused=False)
            lengths[live] += 1
            for row in live:
                stopped = request.stop and reached_stop(model.tokenizer, so_far(row, at + 1), request.stop)
                ended[row] = stopped or tokens[row, at] in model.end_tokens
            self.on_tokens(len(live))
            return torch.zeros_like(logits).scatter_(1, ids.new_tensor(tokens[:, at, None]), 1.0)

        def all_ended(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
            return ids.new_full((len(seeds),), bool(ended.all()), dtype=torch.bool)

        prompts = torch.tensor([request.prompt_ids] * len(seeds), device=model.device)
        with (
            plain_inputs(model.vision, model.module, prompts, [request] * len(seeds)) as inputs,
            model.autocast(),
        ):
            model.module.generate(
                **inputs,
                attention_mask=torch.ones_like(prompts),
                do_sample=False,
                max_new_tokens=request.max_tokens,
                logits_processor=transformers.LogitsProcessorList([force_our_draw]),
                stopping_criteria=transformers.StoppingCriteriaList([all_ended]),
                **_whole_cache(model),
            )
        return [
            Sample(
                tokens[row, :length].tolist(),
                logprobs[row, :length].tolist(),
                not ended[row],
                candidates=candidates[row] or None,
                top_logprobs=tops[row] or None,
            )
            for row, length in enumerate(lengths)
        ]
