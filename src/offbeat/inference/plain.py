"""The reference sampler: the model's own `generate`, one prompt at a time, with only the draw replaced."""

import logging
from collections.abc import Callable, Sequence

import torch
import transformers
from torch import Tensor

from offbeat.errors import RunError
from offbeat.inference.drawing import Draft, extend
from offbeat.models import Policy, is_out_of_memory
from offbeat.records import Request, Sample

log = logging.getLogger("offbeat")


class PlainSampler:
    def __init__(self, policy: Policy, on_tokens: Callable[[int], None]) -> None:
        self.policy = policy
        self.on_tokens = on_tokens

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        model = self.policy.model
        # The model's own sampling defaults, such as a repetition penalty, must not touch the logits.
        own_defaults, model.generation_config = model.generation_config, transformers.GenerationConfig()
        try:
            with self.policy.frozen():
                return [self._sample(request, request.seeds) for request in requests]
        finally:
            model.generation_config = own_defaults

    def _sample(self, request: Request, seeds: list[int]) -> list[Sample]:
        try:
            return self._generate(request, seeds)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if len(seeds) == 1:
            raise RunError("Out of memory while sampling one completion. Lower rollout.max_tokens.")
        half = len(seeds) // 2
        log.warning("Out of memory while sampling; halving the batch to %d sequences.", half)
        return self._sample(request, seeds[:half]) + self._sample(request, seeds[half:])

    def _generate(self, request: Request, seeds: list[int]) -> list[Sample]:
        drafts = [Draft(request, seed, self.policy) for seed in seeds]

        def force_our_draw(ids: Tensor, logits: Tensor) -> Tensor:
            live = [row for row, draft in enumerate(drafts) if not draft.done]
            extend([drafts[row] for row in live], logits[live].float())
            self.on_tokens(len(live))
            chosen = ids.new_tensor([[draft.token_ids[-1]] for draft in drafts])
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        def all_done(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
            return ids.new_full((len(drafts),), all(draft.done for draft in drafts), dtype=torch.bool)

        prompts = torch.tensor([request.prompt_ids] * len(drafts), device=self.policy.device)
        self.policy.model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            max_new_tokens=request.max_tokens,
            logits_processor=transformers.LogitsProcessorList([force_our_draw]),
            stopping_criteria=transformers.StoppingCriteriaList([all_done]),
        )
        return [draft.sample() for draft in drafts]
