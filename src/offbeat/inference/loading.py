"""Builds the engine that the settings ask for, and checks it against the model's own forward pass."""

import dataclasses
from collections.abc import Callable

import torch

from offbeat.config import SamplerSettings
from offbeat.config.schema import Speed
from offbeat.errors import InputError
from offbeat.inference.engine import PagedEngine
from offbeat.inference.interface import Sampler, generate
from offbeat.inference.plain import PlainEngine
from offbeat.inference.vllm import VllmEngine
from offbeat.models import LanguageModel
from offbeat.models.self_check import (
    TOLERANCE,
    fault_of,
    fixed_experts,
    is_rounding,
    rounding_otherwise,
    trial_samples,
    try_gpu_paths,
    warn_of_plain_path,
    why_not_tuned,
)
from offbeat.samples import Request, TrainSample


def load_sampler(
    model: LanguageModel, settings: SamplerSettings, on_tokens: Callable[[int], None] = lambda _: None
) -> Sampler:
    """Build a sampler on a model's present weights. `on_tokens` hears of new tokens, and may raise to stop it."""
    if settings.engine == "vllm":
        vllm = VllmEngine(model.settings, settings, on_tokens=on_tokens)
        vllm.load_weights(model.weights(merged=True))
        vllm.sleep()  # the learner's start-up check comes next
        return vllm
    if settings.speed.path == "auto":
        reason = fault_of(lambda: why_not_tuned(model, model.plain_logits))
        paged = reason or _fastest_that_passes(model, settings, on_tokens)
        if isinstance(paged, PagedEngine):
            return paged
        warn_of_plain_path(paged)
    plain = PlainEngine(model.frozen_copy(), on_tokens)
    if reason := fault_of(lambda: decoding_fault(plain, model)):
        raise InputError(f"The model {model.name} cannot be used, even on the plain path: {reason}.")
    return plain


def _fastest_that_passes(
    model: LanguageModel, settings: SamplerSettings, on_tokens: Callable[[int], None]
) -> PagedEngine | str:
    """Give our engine with all the GPU's fast paths that pass the check, or else the fault that it has without them."""
    passed = []

    def trial(speed: Speed) -> str | None:
        engine = PagedEngine(model.frozen_copy(), dataclasses.replace(settings, speed=speed), on_tokens)
        if fault := fault_of(lambda: decoding_fault(engine, model)):
            engine.sleep()
        else:
            passed.append(engine)
        return fault

    return try_gpu_paths("Sampling", model, settings.speed, trial) or passed[0]


@torch.no_grad()
def decoding_fault(engine: PagedEngine | PlainEngine, model: LanguageModel) -> str | None:
    """Sample a few tokens, score them again with the model's own forward pass, and describe any gap."""
    requests = [Request(s.prompt_ids, [0, 1], 5, 1.0, images=s.images) for s in trial_samples(model)[1:]]
    with fixed_experts(engine.model, model):
        pairs = zip(requests, generate(engine, requests), strict=True)
        engine.sleep()
        samples = [
            TrainSample(r.prompt_ids, s.token_ids, s.logprobs, images=r.images)
            for r, group in pairs
            for s in group
        ]
        ids = [token for sample in samples for token in sample.token_ids]
        logits = model.plain_logits(samples).float().cpu()

        def picked(logits: torch.Tensor) -> torch.Tensor:
            return logits.float().cpu().log_softmax(-1)[range(len(ids)), ids]

        def noise() -> float:
            with rounding_otherwise(model):
                return float((picked(model.plain_logits(samples)) - picked(logits)).abs().mean())

        sampled = torch.tensor([value for sample in samples for value in sample.old_logprobs or ()])
        gap = float((picked(logits) - sampled).abs().mean())
        tolerance = TOLERANCE[model.dtype] * float(logits.nan_to_num(neginf=0).std(-1).mean()) + 1e-5
        if is_rounding(model, gap, tolerance, noise):
            return None
    return f"its log-probs differ by {gap:.2g} a token between sampling and learning"
