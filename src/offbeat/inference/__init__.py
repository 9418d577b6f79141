"""Ids in, ids and log-probs out."""

from collections.abc import Callable, Sequence
from typing import Protocol

from offbeat.config import Config
from offbeat.inference.engine import Engine
from offbeat.inference.plain import PlainSampler
from offbeat.inference.vllm import VllmSampler
from offbeat.models import Policy, cache_bytes
from offbeat.records import Request, Sample

__all__ = ["PlainSampler", "Sampler", "VllmSampler", "make_sampler"]


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        """For each request, one sample per seed, from the policy's weights as they are now."""


def make_sampler(
    policy: Policy, config: Config, on_tokens: Callable[[int], None] = lambda _: None
) -> Sampler:
    """`on_tokens` hears of each batch of new tokens, and may raise to stop the sampler."""
    if config.rollout.engine == "vllm":
        sampler = VllmSampler(config, gpu_share=0.3, on_tokens=on_tokens)  # the policy is on the same GPU
        sampler.load(policy.merged_weights())
        return sampler
    if policy.tuned:
        graphs = config.speed.cuda_graphs and policy.device.type == "cuda"
        return Engine(policy, cache_bytes(config), on_tokens, graphs)
    return PlainSampler(policy, on_tokens)
