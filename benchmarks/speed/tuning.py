"""Finds TRL's fastest settings, by changing one at a time on a small step."""

from typing import Any

from benchmarks.speed.bench import Bench, per_step
from benchmarks.speed.case import Case

PASS = "per_device_train_batch_size"
PAGED = "use_transformers_continuous_batching"
PURE_BF16 = {"bf16": False, "weights": "bfloat16"}
SMALL = {"prompts": 2, "max_tokens": 32}

# The default cache takes half of the machine's memory.
_PAGING = {
    PAGED: True,
    "transformers_continuous_batching_config": {"num_blocks": 48, "max_batch_tokens": 1024},
}
# Gradient checkpointing is not tried, since it only adds work.
_FP32 = [{PASS: 4}, {PASS: 2}, {PASS: 8}, _PAGING]


def on_trl(case: Case, options: dict[str, Any]) -> Case:
    """Hand a case to TRL. Its options alone set its precision, so both comparisons share its fp32 results."""
    return case.but(side="trl", dtype=Case.dtype, options=options)


def describe(options: dict[str, Any]) -> str:
    precision = (
        "pure bf16 weights" if "weights" in options else "bf16 autocast" if options.get("bf16") else "fp32"
    )
    return (
        f"{precision}, {options[PASS]} a pass, {'continuous batching' if options.get(PAGED) else 'generate'}"
    )


def tune(bench: Bench, base: Case) -> tuple[dict[str, Any], list[list[Any]]]:
    """Return the fastest settings, and a row of figures for each trial."""
    best: dict[str, Any] = {}
    fastest, rows = None, []

    def attempt(change: dict[str, Any]) -> None:
        nonlocal best, fastest
        options, timeout = best | change, fastest and 1.5 * fastest["process"]
        result = bench.run(on_trl(base.but(**SMALL), options), trial=bool(fastest), timeout=timeout)
        if "failed" in result:
            rows.append([describe(options), result["failed"].splitlines()[-1][:100], ""])
            return
        rows.append([describe(options), per_step(result), result["peak_gib"]])
        if fastest is None or per_step(result) < per_step(fastest):
            best, fastest = options, result

    for change in _FP32:
        attempt(change)
    if base.dtype == "bfloat16":
        attempt({"bf16": True})
        attempt(PURE_BF16)
        # Faster products can favour a larger pass, or the other way to sample.
        attempt({PASS: 2 * best[PASS]})
        attempt({PAGED: False} if best.get(PAGED) else _PAGING)
    return best, rows
