"""Times one whole step of a model of real size, beside plain transformers and beside what the device can do."""

import functools
import gc
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from offbeat.algorithms import Objective
from offbeat.config import LearnerSettings, ModelSettings, SamplerSettings, load_config
from offbeat.inference import load_sampler
from offbeat.learner import LocalLearner
from offbeat.models import LanguageModel
from offbeat.models.memory import kv_bytes_per_token
from offbeat.models.self_check import TOLERANCE
from offbeat.samples import Request, Sample, TrainSample
from offbeat.trainer.update import sampler_gap

LEAST_GIB = 38  # of a GPU, to hold Qwen2.5-1.5B with its gradients and AdamW


@dataclass(frozen=True)
class Workload:
    """The defaults are Qwen2.5-1.5B's shape, at 32 prompts × 8 completions × 512 tokens."""

    prompts: int = 32
    group_size: int = 8
    tokens: int = 512
    prompt_tokens: int = 96
    layers: int = 28
    heads: int = 12
    head_size: int = 128
    inner: int = 8960
    vocabulary: int = 151_936
    probe: int = 8192  # the side of the matrices with which the device's own speed is measured

    def module(self, device: torch.device, dtype: torch.dtype) -> Any:
        shape = transformers.Qwen2Config(
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=2,
            hidden_size=self.heads * self.head_size,
            intermediate_size=self.inner,
            vocab_size=self.vocabulary,
            tie_word_embeddings=True,
        )
        with device:
            return transformers.AutoModelForCausalLM.from_config(shape, dtype=dtype).eval()

    def prompt_ids(self) -> list[list[int]]:
        draws = random.Random(0)
        return [draws.choices(range(self.vocabulary), k=self.prompt_tokens) for _ in range(self.prompts)]


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def _device_rates(device: torch.device, side: int) -> tuple[float, float]:
    """Measure the bytes a second that a copy reads and writes, and the FLOPs a second of a bf16 product."""
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    source = matrix.repeat(8, 1)
    copying = functools.partial(torch.empty_like(source).copy_, source)
    copy, product = (
        min(_seconds(device, work) for _ in range(9)) for work in (copying, lambda: matrix @ matrix)
    )
    return 2 * source.nbytes / copy, 2 * side**3 / product


@dataclass(frozen=True)
class _Ours:
    sampling: float
    learning: float
    decoding_step: float  # the median
    decoding_bytes: int  # that the middle step must read
    learning_flops: int  # of the matrix products
    right: bool


def _time_ours(work: Workload, device: torch.device) -> _Ours:
    config = load_config({"device": device.type, "dtype": "bfloat16", "algorithm": "grpo"})
    model = LanguageModel(work.module(device, torch.float32), None, ModelSettings.of(config))
    learner = LocalLearner(model, LearnerSettings.of(config))
    engine, prompts = load_sampler(model, SamplerSettings.of(config)), work.prompt_ids()
    tuned, size = learner.tune(engine.tuned), work.group_size
    for _ in range(2):  # the first compiles the kernels
        started, ticks, groups = time.perf_counter(), [], dict[int, list[Sample]]()
        engine.load_weights(learner.weights())
        for key, ids in enumerate(prompts):
            engine.add(key, Request(ids, list(range(key * size, (key + 1) * size)), work.tokens, 1.0))
        while len(groups) < len(prompts):
            ticks.append(_seconds(device, lambda: groups.update(engine.step())))  # noqa: B023
        engine.sleep()
        sampled, scale = time.perf_counter(), 1 / (len(prompts) * size * work.tokens)
        samples = [
            TrainSample(prompts[key], one.token_ids, one.logprobs, index % 2 - 0.5, scale)
            for key, group in groups.items()
            for index, one in enumerate(group)
        ]
        update = learner.forward_backward(samples, Objective(config.algorithm).loss)
        step = learner.optim_step(1e-6)
        _seconds(device, lambda: None)
    learning, gap = time.perf_counter() - sampled, sampler_gap(samples, update.logprobs) or 0.0
    weights = sum(weight.numel() for weight in model.module.parameters())
    shared, drawn = work.prompts * work.prompt_tokens, len(samples) * work.tokens
    body = weights - model.module.get_output_embeddings().weight.numel()
    return _Ours(
        sampled - started,
        learning,
        statistics.median(ticks),
        2 * weights + (shared + drawn // 2) * kv_bytes_per_token(model.architecture, model.dtype),
        6 * (body * shared + weights * drawn),
        tuned and not step.skipped and gap < TOLERANCE[model.dtype],
    )


def _time_plain(work: Workload, device: torch.device) -> float:
    """Time `generate` on all sequences at once, a backward pass for each group, and AdamW, all in pure bf16."""
    module = work.module(device, torch.bfloat16)
    adamw = torch.optim.AdamW(module.parameters(), lr=1e-6, fused=True)
    prompts = torch.tensor(work.prompt_ids(), device=device).repeat_interleave(work.group_size, 0)
    advantages = torch.arange(work.group_size, device=device)[:, None] % 2 - 0.5

    def step(tokens: int) -> None:
        options = {"attention_mask": torch.ones_like(prompts), "do_sample": True, "top_k": 0}
        for ids in module.generate(prompts, max_new_tokens=tokens, **options).split(work.group_size):
            logits = module(ids[:, :-1], use_cache=False, logits_to_keep=tokens).logits
            logprobs = logits.log_softmax(-1).gather(2, ids[:, -tokens:, None])[..., 0]
            (-advantages * logprobs).mean().backward()
        adamw.step()
        adamw.zero_grad()

    step(min(work.tokens, 8))
    return _seconds(device, lambda: step(work.tokens))


def whole_step(work: Workload, device: torch.device) -> tuple[bool, str]:
    """The verdict is on the numbers alone. The speeds are for people to judge."""
    bandwidth, peak = _device_rates(device, work.probe)
    ours = _time_ours(work, device)
    gc.collect()  # our model lies in reference cycles, and the plain one needs its room
    plain, total = _time_plain(work, device), ours.sampling + ours.learning
    detail = (
        f"{total:.1f} s, {plain / total:.1f} times plain transformers' speed; sampling {ours.sampling:.1f} s, "
        f"a decoding step {1e3 * ours.decoding_step:.1f} ms, "
        f"{ours.decoding_step * bandwidth / ours.decoding_bytes:.1f} times the memory bound; "
        f"learning {ours.learning:.1f} s, {ours.learning_flops / ours.learning / peak:.0%} of peak"
    )
    return ours.right, detail if ours.right else f"sampler and learner disagree; {detail}"
