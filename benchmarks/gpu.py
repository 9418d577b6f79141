"""Runs all that should be checked on a GPU, unattended, and writes one file. `make gpu` starts it.

python -m benchmarks.gpu [doctor] [tests] [speed] [--output FILE] [--pretend]

Each part is a process with a time limit, so a hang or a broken CUDA context costs only that part. `--pretend`
rehearses at tiny sizes on the tests' pretended GPU, where the timings mean nothing.
"""

import argparse
import contextlib
import functools
import gc
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = {"doctor": 520, "tests": 520, "speed": 420}


def doctor(pretend):
    from offbeat.commands.doctor import checks, timing

    if pretend:
        checks._SHAPE |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
        checks._SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
        checks._CASES = {name: checks._CASES[name] for name in ("memory given back",)}
        timing.LEAST_GIB = 1000
    print(checks.describe_machine())
    passed = True
    for row in checks.run_checks():
        print(f"{'ok' if row['ok'] else 'FAILED':6}  {row['name']}: {row['detail']}")
        passed &= row["ok"]
    return passed


def tests(pretend):
    import pytest

    files = ["tests/test_cuda.py"] + ["tests/kernels/test_gpu_kernels.py"] * (not pretend)
    return pytest.main([*files, "-v", "--tb=short", "--durations=5", "-p", "no:cacheprovider"]) == 0


def speed(pretend):
    passed = True
    for measure in (attention, functools.partial(profile, True), functools.partial(profile, False)):
        try:
            measure(pretend)
        except Exception:
            traceback.print_exc()
            passed = False
        gc.collect()
    return passed


def seconds_of(work, repeats):
    """Time the quickest of some calls, after one that may compile."""
    import torch

    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def profile(compiled, pretend):
    """Time and profile the sampling and the learning of a step, on a random model of Qwen2.5-1.5B's shape."""
    import torch

    from offbeat.algorithms import Objective
    from offbeat.commands.doctor.timing import Workload
    from offbeat.config import LearnerSettings, ModelSettings, SamplerSettings, load_config
    from offbeat.inference import generate, load_sampler
    from offbeat.learner import LocalLearner
    from offbeat.models import LanguageModel
    from offbeat.samples import Request, TrainSample

    work = Workload(1, 2, 2, 3, 1, 2, 16, 16, 64) if pretend else Workload(prompts=16, tokens=64)
    config = load_config(
        {"device": "cuda", "dtype": "bfloat16", "algorithm": "grpo", "speed.compile": compiled}
    )
    model = LanguageModel(
        work.module(torch.device("cpu" if pretend else "cuda"), torch.float32), None, ModelSettings.of(config)
    )
    learner, engine = (
        LocalLearner(model, LearnerSettings.of(config)),
        load_sampler(model, SamplerSettings.of(config)),
    )
    learner.tune(engine.tuned)
    seeds = (list(range(i * work.group_size, (i + 1) * work.group_size)) for i in range(work.prompts))
    requests = [
        Request(ids, own, work.tokens, 1.0) for ids, own in zip(work.prompt_ids(), seeds, strict=True)
    ]
    samples = []

    def sampling():
        groups = zip(requests, generate(engine, requests), strict=True)
        samples[:] = [
            TrainSample(r.prompt_ids, s.token_ids, s.logprobs, 1.0, 1e-4) for r, own in groups for s in own
        ]
        engine.sleep()

    def learning():
        learner.forward_backward(samples, Objective(config.algorithm).loss)
        learner.optim_step(0.0)

    for phase in (sampling, learning):
        seconds = seconds_of(phase, 1 if pretend else 3)
        used = engine.runner.compiled if phase is sampling else learner.policy.compiled
        print(f"\n{phase.__name__}, {'' if used else 'not '}compiled: {seconds:.3f} s")
        with torch.profiler.profile(
            activities=None if pretend else [torch.profiler.ProfilerActivity.CUDA]
        ) as found:
            phase()
        print(
            found.key_averages().table(
                sort_by="self_device_time_total", row_limit=15, max_name_column_width=70
            )
        )
        assert used == compiled, "compilation failed the start-up check"


def attention(pretend):
    """Time attention and its gradient over one causal sequence, with Qwen3-1.7B's heads."""
    import torch
    from torch.nn.attention import flex_attention as flex

    from offbeat.learner.gpu import GpuPackedPlan
    from offbeat.learner.packing import pack
    from offbeat.models.attention import Layer
    from offbeat.models.self_check import relative_error

    tokens, heads, size = (20, 2, 16) if pretend else (8192, 16, 128)
    device = torch.device("cuda")
    *qkv, incoming = (
        torch.randn(tokens, n, size).to(device, torch.bfloat16)
        for n in (heads, heads // 2, heads // 2, heads)
    )
    qkv, plan = [part.requires_grad_() for part in qkv], GpuPackedPlan(pack([[0] * tokens]), device)

    def by_head(attend, **options):
        return lambda: attend(*(part.transpose(0, 1)[None] for part in qkv), enable_gqa=True, **options)[
            0
        ].transpose(0, 1)

    def with_flex():
        mask = flex.create_block_mask(
            lambda _, __, query, key: query >= key, None, None, tokens, tokens, device
        )
        return by_head(torch.compile(flex.flex_attention), block_mask=mask)

    sides = {
        "SDPA": lambda: by_head(torch.nn.functional.scaled_dot_product_attention, is_causal=True),
        "ours": lambda: functools.partial(plan.attend, Layer(0, size**-0.5, None, None), *qkv),
    } | ({} if pretend else {"FlexAttention": with_flex})  # which needs a real compiler's GPU
    print(f"| {tokens} tokens | Forward, ms | With the gradient, ms | Error from SDPA |\n|---|---|---|---|")
    expected = None
    for name, build in sides.items():
        forward = build()

        def both(forward=forward):
            return [output := forward(), *torch.autograd.grad(output, qkv, incoming)]

        found = [part.detach().float() for part in both()]
        error = max(map(relative_error, found, expected := expected or found))
        times = (1e3 * seconds_of(work, 1 if pretend else 10) for work in (forward, both))
        print("| {} | {:.2f} | {:.2f} | {:.1e} |".format(name, *times, error))
        assert error < 2e-2


def run_here(part, pretend):
    with contextlib.ExitStack() as stack:
        if pretend and part != "tests":  # the tests pretend for themselves
            sys.path.insert(0, str(ROOT / "tests"))
            from pretend_gpu import pretend_gpu

            import offbeat.commands.doctor.checks  # noqa: F401 (transformers must load before the pretence)
            from offbeat.models import self_check

            self_check._PROMPT_TOKENS["cuda"] = 6
            stack.enter_context(pretend_gpu())
        return globals()[part](pretend)


def run_apart(part, pretend, report):
    command = [sys.executable, "-u", "-m", "benchmarks.gpu", part, "--here", *["--pretend"] * pretend]
    environment = os.environ | ({"PRETEND_GPU": "1", "TRITON_INTERPRET": "1"} if pretend else {})
    print(f"\n# {part}\n", file=report, flush=True)
    started = time.monotonic()
    process = subprocess.Popen(
        command, stdout=report, stderr=report, env=environment, cwd=ROOT, process_group=0
    )
    try:
        verdict = "FAILED" if process.wait(SECONDS[part]) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "RAN OUT OF TIME"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    for file in (report, sys.stdout):
        print(f"{part}: {verdict} in {time.monotonic() - started:.0f} s", file=file, flush=True)
    return verdict == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(SECONDS))
    parser.add_argument("--output", type=Path, default=Path("runs/gpu.txt"), help="the file to add to")
    parser.add_argument("--pretend", action="store_true")
    parser.add_argument(
        "--here", action="store_true", help="run one part in this process, with no time limit"
    )
    given = parser.parse_args()
    if unknown := set(given.parts) - set(SECONDS):
        parser.error(f"{min(unknown)} is not one of {', '.join(SECONDS)}")
    if given.here:
        import torch

        if not (given.pretend or torch.cuda.is_available()):
            sys.exit("torch finds no GPU here. To rehearse without one, add PRETEND=1.")
        sys.exit(not run_here(given.parts[0], given.pretend))
    given.output.parent.mkdir(parents=True, exist_ok=True)
    with given.output.open("a") as report:
        passed = [run_apart(part, given.pretend, report) for part in given.parts or SECONDS]
    print(f"The report is {given.output}.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
