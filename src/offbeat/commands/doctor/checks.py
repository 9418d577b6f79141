"""Lists the checks of `offbeat doctor`. Most compare a fast path with the plain one, on a small random model."""

import functools
import gc
import logging
import platform
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import transformers

from offbeat import kernels
from offbeat.algorithms import Loss
from offbeat.commands.doctor import resume, sandbox, timing
from offbeat.config import LearnerSettings, ModelSettings, SamplerSettings, load_config
from offbeat.inference import generate, load_sampler
from offbeat.learner import LocalLearner
from offbeat.learner.self_check import errors
from offbeat.models import LanguageModel
from offbeat.models.hardware import choose_device, has_bfloat16, host_syncs
from offbeat.models.memory import GIB
from offbeat.models.precision import dither
from offbeat.models.self_check import SLOWER_BECAUSE, TOLERANCE
from offbeat.samples import Request, Sample, TrainSample

T = TypeVar("T")
Verdict = tuple[bool, str]

_SHAPE = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 3, "vocab_size": 4096}
_SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64}
# A CPU fuses Qwen3's layers whole. Gemma 2 has a window and soft caps, and gpt-oss has sinks and experts.
_MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "gemma2": {"sliding_window": 40, "attn_logit_softcapping": 5.0},
    "gpt_oss": {"sliding_window": 40, "num_local_experts": 2, "num_experts_per_tok": 2},
}
_PROMPTS = [
    [*range(100, 170), *random.Random(seed).choices(range(4096), k=9 * seed + 3)] for seed in range(3)
]
_REQUESTS = [Request(ids, list(range(8 * i, 8 * i + 8)), 24, 1.0) for i, ids in enumerate(_PROMPTS)]


def _module(kind: str) -> Any:
    shape = transformers.AutoConfig.for_model(
        kind, **_SHAPE, **_MODELS[kind], eos_token_id=None, initializer_range=0.05
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = transformers.AutoModelForCausalLM.from_config(
            shape, attn_implementation="eager" if _MODELS[kind] else None
        )
    return module.eval()


def _model(kind: str, settings: dict[str, Any], trainable: bool) -> LanguageModel:
    model = LanguageModel(_module(kind), None, ModelSettings.of(load_config(settings)), trainable)
    for name, weight in model.module.named_parameters():
        if "lora_B" in name:  # a fresh adapter changes nothing
            weight.data += 0.01
    return model


def _sampler_settings(*settings: dict[str, Any]) -> SamplerSettings:
    return SamplerSettings.of(load_config(*settings))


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
    fast, plain = (
        load_sampler(model, _sampler_settings(settings, {"speed.path": path})) for path in ("auto", "plain")
    )
    (groups, seconds), (_, plain_seconds) = (
        _timed(functools.partial(generate, e, _REQUESTS)) for e in (fast, plain)
    )
    gap = _gap(model, groups)
    detail = f"log-prob gap {gap:.1e}, {seconds:.2f} s, {plain_seconds / seconds:.1f} times the plain speed"
    return gap < TOLERANCE[model.dtype], detail


def _full_cache(kind: str, settings: dict[str, Any]) -> Verdict:
    """Sample through a cache of a few blocks, after new weights have made its prefixes stale."""
    model = _model(kind, settings, trainable=False)
    engine = load_sampler(model, _sampler_settings(settings, {"rollout.cache_gib": 1e-3}))
    generate(engine, _REQUESTS[:1])
    engine.load_weights(
        [(name, 1.5 * weight) for name, weight in model.weights(merged=False) if "v_proj" in name]
    )
    gap = _gap(model, generate(engine, _REQUESTS))  # the model shares the weights that its engine takes
    return gap < TOLERANCE[model.dtype], f"log-prob gap {gap:.1e}"


def _host_syncs(kind: str, settings: dict[str, Any]) -> Verdict:
    """Count how often the host waits for the GPU, from the prompts through forks and graphs to the last token."""
    steps: list[int] = []
    engine = load_sampler(_model(kind, settings, trainable=False), _sampler_settings(settings), steps.append)
    steps.clear()
    with warnings.catch_warnings(record=True, action="always") as caught, host_syncs("warn"):
        generate(engine, _REQUESTS)
    syncs = sum("synchronizing" in str(warning.message) for warning in caught or ())
    return syncs == len(steps), f"{syncs} in {len(steps)} steps"


def _memory_given_back(kind: str, settings: dict[str, Any]) -> Verdict:
    engine = load_sampler(_model(kind, settings, trainable=False), _sampler_settings(settings))
    gc.collect()  # earlier checks' models must not be freed in between
    before = torch.cuda.memory_allocated()
    engine.add(0, Request(_PROMPTS[0], list(range(8)), 20_000, 1.0))  # for which it reserves a large cache
    engine.step()
    taken = torch.cuda.memory_allocated() - before
    engine.sleep()
    kept = torch.cuda.memory_allocated() - before
    return (
        kept < taken / 20,
        f"the engine took {taken >> 20} MiB, and keeps {kept >> 20} while the learner works",
    )


def _resuming(kind: str, settings: dict[str, Any]) -> Verdict:
    return resume.exact_resume(_module(kind), settings)


def _learning(kind: str, settings: dict[str, Any]) -> Verdict:
    draws, config = random.Random(0), load_config(settings, {"log.kl_share": 0})
    samples = [
        TrainSample(ids, draws.choices(range(4096), k=8 * i), None, i - 3.5, 0.01)
        for ids in _PROMPTS
        for i in range(1, 7)
    ]
    learner = LocalLearner(_model(kind, settings, trainable=True), LearnerSettings.of(config))

    def trial() -> tuple[torch.Tensor, list[torch.Tensor]]:
        learner.zero_grad()
        logprobs = [value for row in learner.forward_backward(samples, Loss()).logprobs for value in row]
        return torch.tensor(logprobs), [
            p.grad.cpu() for p in learner.policy.parameters.values() if p.grad is not None
        ]

    expected, plain_seconds = _timed(trial)
    learner.tune()
    found, seconds = _timed(trial)
    worst = max(errors(found, expected))
    detail = (
        f"gradient error {worst:.1e}, {seconds:.2f} s, {plain_seconds / seconds:.1f} times the plain speed"
    )
    return worst < TOLERANCE[learner.policy.model.dtype], detail


def _dithering(device: torch.device) -> Verdict:
    weights = torch.full((2**23,), 1 + 2**-10, device=device)
    share, seconds = _timed(lambda: float((dither(weights, "weight") > 1).float().mean()))
    varied = torch.randn(2**19, generator=torch.Generator().manual_seed(0))
    if not torch.equal(dither(varied.to(device), "weight").cpu(), dither(varied, "weight")):
        return False, "this device rounds otherwise than a CPU"
    detail = f"{share:.4f} of the weights round up where 0.1250 should, {seconds:.2f} s"
    return abs(share - 1 / 8) < 3e-3, detail


def _whole_step(device: torch.device) -> Verdict:
    gpu = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    if gpu < timing.LEAST_GIB * GIB or not has_bfloat16(device):
        return True, f"skipped, since it needs a GPU with bf16 and {timing.LEAST_GIB} GiB"
    return timing.whole_step(timing.Workload(), device)


_GPU: dict[str, Any] = {"device": "cuda"}
# A case runs in each dtype and on each device that its settings allow. "auto" is the device's own dtype alone.
_CASES: dict[str, tuple[Callable[[str, dict[str, Any]], Verdict], str, dict[str, Any]]] = {
    "sampling": (_sampling, "qwen3", {}),
    "sampling, window and cap": (_sampling, "gemma2", {}),
    "sampling, LoRA": (_sampling, "qwen3", {"lora": {}}),
    # Whether a graph can hold experts depends on the GPU and the dtype.
    "sampling, sinks": (_sampling, "gpt_oss", _GPU | {"speed.cuda_graphs": False}),
    "sampling, no graphs": (_sampling, "qwen3", _GPU | {"speed.cuda_graphs": False}),
    "sampling, no kernels": (_sampling, "qwen3", _GPU | {"speed.varlen_attention": False}),
    "sampling, not compiled": (_sampling, "qwen3", _GPU | {"speed.compile": False}),
    "full cache, new weights": (_full_cache, "qwen3", {}),
    "host syncs": (_host_syncs, "qwen3", _GPU | {"dtype": "auto"}),
    "memory given back": (_memory_given_back, "qwen3", _GPU | {"dtype": "auto"}),
    "learning": (_learning, "qwen3", {}),
    "learning, window and cap": (_learning, "gemma2", {}),
    "learning, LoRA": (_learning, "qwen3", {"lora": {}, "dtype": "auto"}),
    "learning, sinks": (
        _learning,
        "gpt_oss",
        _GPU | {"dtype": "float32"},
    ),  # in bf16, rounding nears the tolerance
    "learning, no kernels": (_learning, "qwen3", _GPU | {"speed.varlen_attention": False}),
    "learning, not compiled": (_learning, "qwen3", _GPU | {"speed.compile": False}),
    "exact resume": (_resuming, "qwen3", {"dtype": "auto"}),
    "exact resume, LoRA": (_resuming, "qwen3", _GPU | {"lora": {}, "dtype": "auto"}),
}


def checks_for(device: torch.device) -> Iterator[tuple[str, Callable[[], Verdict]]]:
    if device.type == "cpu":
        yield "CPU kernels", lambda: (True, "loaded") if kernels.on(device) else (False, "they cannot load")
    yield "sandbox", sandbox.confines
    yield "cast to bf16", lambda: _dithering(device)
    dtypes = ("float32", "bfloat16")[: 1 + has_bfloat16(device)]
    for dtype in dtypes:
        for name, (check, kind, settings) in _CASES.items():
            here = {"device": device.type, "dtype": dtype}
            allowed = {*here.values(), "auto"} if dtype == dtypes[-1] else {*here.values()}
            if all(settings[key] in allowed for key in here.keys() & settings.keys()):
                yield f"{name}, {dtype}", functools.partial(check, kind, settings | here)
    yield "Qwen2.5-1.5B's shape, 32 × 8 × 512", lambda: _whole_step(device)


def verdict_of(check: Callable[[], Verdict]) -> Verdict:
    """Run a check in silence. It has failed if it raises, or if a fast path falls back in it."""
    log, said = logging.getLogger("offbeat"), list[str]()

    def keep(record: logging.LogRecord) -> bool:
        said.append(record.getMessage())
        return False

    log.addFilter(keep)
    try:
        verdict = check()
    except Exception as error:
        verdict = False, f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    finally:
        log.removeFilter(keep)
    # Where the CPU kernels cannot load, their line gives the cause. That fails no row of a GPU.
    reasons = [line for line in said if SLOWER_BECAUSE in line or ("CPU kernels" in line and not verdict[0])]
    return (False, reasons[0]) if reasons else verdict


def run_checks() -> Iterator[dict[str, Any]]:
    """Yield each check's name, verdict and detail as it ends. After a failure, the rest go on."""
    for name, check in checks_for(choose_device("auto")):
        ok, detail = verdict_of(check)
        yield {"name": name, "ok": bool(ok), "detail": detail}


def describe_machine() -> str:
    cpu = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{device}; {platform.system()}, {versions}"
