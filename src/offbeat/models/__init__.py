"""A transformers model, and the two ways to run it that the sampler and the learner share."""

from offbeat.models.hardware import gathered, is_out_of_memory
from offbeat.models.loading import base_of, context_length, load_architecture, load_tokenizer, prompt_limit
from offbeat.models.memory import cache_bytes, estimate_memory, kv_bytes_per_token, micro_batch_tokens
from offbeat.models.policy import Policy, load_policy

__all__ = [
    "Policy",
    "base_of",
    "cache_bytes",
    "context_length",
    "estimate_memory",
    "gathered",
    "is_out_of_memory",
    "kv_bytes_per_token",
    "load_architecture",
    "load_policy",
    "load_tokenizer",
    "micro_batch_tokens",
    "prompt_limit",
]
