"""`offbeat doctor` checks and times each fast path against the plain one, on small random models."""

import functools
import platform
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import transformers

from offbeat import kernels
from offbeat.algorithms import Method
from offbeat.config import load_config
from offbeat.inference import generate, load_engine
from offbeat.learner import Learner
from offbeat.learner.self_check import errors
from offbeat.models import LanguageModel
from offbeat.models.hardware import choose_device, has_bfloat16
from offbeat.models.precision import dither
from offbeat.models.self_check import TOLERANCE
from offbeat.records import Request, Sample, TrainSample

T = TypeVar("T")
Verdict = tuple[bool, str]

_SHAPE = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 3, "vocab_size": 4096}
_SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64}
# Qwen3's layers are fused whole. Gemma 2 keeps its own modules, and has a window and soft caps.
_MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "gemma2": {"sliding_window": 40, "attn_logit_softcapping": 5.0},
}
_PROMPTS = [
    [*range(100, 170), *random.Random(seed).choices(range(4096), k=9 * seed + 3)] for seed in range(3)
]
_REQUESTS = [Request(ids, list(range(8 * i, 8 * i + 8)), 24, 1.0) for i, ids in enumerate(_PROMPTS)]


def _model(kind: str, settings: dict[str, Any], trainable: bool) -> LanguageModel:
    shape = transformers.AutoConfig.for_model(
        kind, **_SHAPE, **_MODELS[kind], eos_token_id=None, initializer_range=0.05
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = transformers.AutoModelForCausalLM.from_config(
            shape, attn_implementation="eager" if _MODELS[kind] else None
        )
    return LanguageModel(module.eval(), None, load_config(settings), trainable)


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    """Time the second call, since the first may compile. Each piece of work ends by reading from the device."""
    work()
    started = time.perf_counter()
    return work(), time.perf_counter() - started


@torch.no_grad()
def _gap(model: LanguageModel, groups: list[list[Sample]]) -> float:
    samples = [
        TrainSample(ids, s.token_ids, s.logprobs)
        for ids, group in zip(_PROMPTS, groups, strict=True)
        for s in group
    ]
    ids = [token for sample in samples for token in sample.token_ids]
    scored = model.plain_logits(samples).float().log_softmax(-1)[range(len(ids)), ids].tolist()
    drawn = [value for sample in samples for value in sample.old_logprobs or ()]
    return statistics.fmean(abs(a - b) for a, b in zip(scored, drawn, strict=True))


def _sampling(kind: str, settings: dict[str, Any]) -> Verdict:
    model = _model(kind, settings, trainable=False)
    model.load_weights((name, weight + 0.01) for name, weight in model.weights(False) if "lora_B" in name)
    fast, plain = (
        load_engine(model, load_config(settings, {"speed.path": path})) for path in ("auto", "plain")
    )
    (groups, seconds), (_, plain_seconds) = (
        _timed(functools.partial(generate, e, _REQUESTS)) for e in (fast, plain)
    )
    gap = _gap(model, groups)
    detail = f"log-prob gap {gap:.1e}, {seconds:.2f} s, {plain_seconds / seconds:.1f} times the plain speed"
    return fast.tuned and gap < TOLERANCE[
        model.dtype
    ], detail if fast.tuned else "it fell back to the plain path"


def _full_cache(kind: str, settings: dict[str, Any]) -> Verdict:
    """Sample through a cache of a few blocks, after new weights have made its prefixes stale."""
    model = _model(kind, settings, trainable=False)
    engine = load_engine(model, load_config(settings, {"rollout.cache_gib": 1e-3}))
    generate(engine, _REQUESTS[:1])
    engine.load_weights(
        [(name, 1.5 * weight) for name, weight in model.weights(merged=False) if "v_proj" in name]
    )
    gap = _gap(model, generate(engine, _REQUESTS))  # the model shares the weights that its engine takes
    return engine.tuned and gap < TOLERANCE[model.dtype], f"log-prob gap {gap:.1e}"


def _learning(kind: str, settings: dict[str, Any]) -> Verdict:
    draws, config = random.Random(0), load_config(settings, {"algorithm": "reinforce", "log.kl_share": 0})
    samples = [
        TrainSample(ids, draws.choices(range(4096), k=8 * i), None, i - 3.5, 0.01)
        for ids in _PROMPTS
        for i in range(1, 7)
    ]
    learner = Learner(_model(kind, settings, trainable=True), Method(config.algorithm), config)

    def trial() -> tuple[torch.Tensor, list[torch.Tensor]]:
        logprobs = [value for row in learner.accumulate(samples).logprobs for value in row]
        return torch.tensor(logprobs), [
            p.grad.cpu() for p in learner.policy.parameters.values() if p.grad is not None
        ]

    expected, plain_seconds = _timed(trial)
    if not learner.tune():
        return False, "it fell back to the plain path"
    found, seconds = _timed(trial)
    worst = max(errors(found, expected))
    detail = (
        f"gradient error {worst:.1e}, {seconds:.2f} s, {plain_seconds / seconds:.1f} times the plain speed"
    )
    return worst < TOLERANCE[learner.policy.model.dtype], detail


def _dithering(device: torch.device) -> Verdict:
    weights = torch.full((2**23,), 1 + 2**-10, device=device)
    share, seconds = _timed(lambda: float((dither(weights, "weight") > 1).float().mean()))
    return abs(
        share - 1 / 8
    ) < 3e-3, f"{share:.4f} of the weights round up where 0.1250 should, {seconds:.2f} s"


_CASES: dict[str, tuple[Callable[[str, dict[str, Any]], Verdict], str, dict[str, Any]]] = {
    "sampling, fused layers": (_sampling, "qwen3", {}),
    "sampling, own modules": (_sampling, "gemma2", {}),
    "sampling, LoRA": (_sampling, "qwen3", {"lora": {}}),
    "sampling, CUDA graphs": (_sampling, "qwen3", {"device": "cuda", "speed.cuda_graphs": True}),
    "full cache, new weights": (_full_cache, "qwen3", {}),
    "learning, fused modules": (_learning, "qwen3", {}),
    "learning, own modules": (_learning, "gemma2", {}),
    "learning, varlen": (
        _learning,
        "qwen3",
        {"device": "cuda", "dtype": "bfloat16", "speed.varlen_attention": True},
    ),
}


def _checks(device: torch.device) -> Iterator[tuple[str, Callable[[], Verdict]]]:
    if device.type == "cpu":
        yield "CPU kernels", lambda: (True, "loaded") if kernels.on(device) else (False, "they cannot load")
    yield "cast to bf16", lambda: _dithering(device)
    for dtype in ("float32", "bfloat16")[: 1 + has_bfloat16(device)]:
        here = {"device": device.type, "dtype": dtype}
        for name, (check, kind, settings) in _CASES.items():
            if all(settings.get(key, value) == value for key, value in here.items()):
                yield f"{name}, {dtype}", functools.partial(check, kind, here | settings)


def run_checks() -> Iterator[dict[str, Any]]:
    """Yield each check's name, verdict and detail as it ends. One that raises has failed, and the rest go on."""
    for name, check in _checks(choose_device("auto")):
        try:
            ok, detail = check()
        except Exception as error:
            ok, detail = False, f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        yield {"name": name, "ok": bool(ok), "detail": detail}


def describe_machine() -> str:
    cpu = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{device}; {platform.system()}, {versions}"
