"""The benchmark's sections. Each runs its cases and prints a table."""

import functools
from collections.abc import Callable
from typing import Any

from benchmarks.speed.bench import Bench, Result, matmul_peak, per_step, print_table
from benchmarks.speed.case import Case
from benchmarks.speed.tricks import TRICKS
from offbeat.cli.demo import QUICKSTART
from offbeat.config import load_config

_PARTS = ["Side", "s/step", "Sampling", "Reward", "Learning", "Tokens/step", "Groups with signal", "Peak GiB"]
_START_UP = 25  # seconds allowed for imports and loading, on top of a trial's time
_ROUNDS = 3
_peak = functools.cache(matmul_peak)


def _row(name: str, result: Result) -> list[Any]:
    times = [per_step(result, part) for part in ("seconds", "sampling", "reward", "learning")]
    share = f"{result['flops'] / result['seconds'] / _peak():.0%}" if "flops" in result else ""
    return [
        name,
        *times,
        round(per_step(result, "tokens")),
        f"{result['signal']:.0%}",
        f"{result['peak_gib']:.2f}",
        share,
    ]


def _print_sides(title: str, results: dict[str, Result]) -> None:
    rows = [_row(name, result) for name, result in results.items()]
    print_table(title, [*_PARTS, f"Of matmul peak ({_peak() / 1e9:.0f} GFLOP/s)"], rows)


def _trials(bench: Bench, base: Case) -> tuple[dict[str, Any], list[list[Any]]]:
    """TRL's fastest settings, found one at a time on a smaller step, and every trial's figures."""
    small = base.but(side="trl", prompts=2, max_tokens=48)
    batching = {"num_blocks": 32, "max_batch_tokens": 1024}  # its default takes half of the memory
    changes: list[dict[str, Any]] = [
        *({"per_device_train_batch_size": size} for size in (4, 2, 8, 16)),
        {"gradient_checkpointing": True},
        {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": batching},
        {"bf16": True},
        {"bf16": True, "weights": "bfloat16"},
    ]
    best: dict[str, Any] = {}
    fastest, rows = None, []
    for change in changes:
        result = bench.run(small.but(options=best | change), timeout=fastest and 1.3 * fastest + _START_UP)
        rows.append([change, result.get("failed") or result["seconds"], result.get("peak_gib", "")])
        if "failed" not in result and (fastest is None or result["seconds"] < fastest):
            best, fastest = best | change, result["seconds"]
    return best, rows


def tuning(bench: Bench, base: Case) -> None:
    best, rows = _trials(bench, base)
    print_table("TRL's settings, on 2 × 8 × 48 tokens", ["Change", "Seconds", "Peak GiB"], rows)
    print(f"\nTRL runs with {best}.")


def _versus(title: str, **workload: Any) -> Callable[[Bench, Case], None]:
    def section(bench: Bench, base: Case) -> None:
        case, options = base.but(**workload), _trials(bench, base)[0]
        if case.full_length:  # the same tokens per pass, or it would not fit in memory
            options |= {"per_device_train_batch_size": 1}
        theirs, ours = bench.must_run(case.but(side="trl", options=options)), bench.must_run(case)
        _print_sides(title, {"TRL": theirs, "offbeat": ours})
        speed, memory = per_step(theirs) / per_step(ours), ours["peak_gib"] / theirs["peak_gib"]
        print(f"\n{speed:.2f} times TRL's speed, in {memory:.0%} of its memory.")

    return section


def quick(bench: Bench, base: Case) -> None:
    _print_sides("Our side alone", {"offbeat": Bench(None).must_run(base)})


def race(bench: Bench, base: Case) -> None:
    """A run stops once it cannot beat its side's best. TRL's also stop once they cannot come within 4× of ours."""
    quickstart = load_config(QUICKSTART)
    whole = bench.must_run(base.but(target_accuracy=2.0, steps=quickstart.steps, lr=quickstart.optim.lr))
    target, rows = whole["accuracies"][-1], []
    best = {"ours": whole["seconds"]}
    for side, options in (("ours", {}), ("trl", _trials(bench, base)[0])):
        for lr in (1e-5, 2e-5, 5e-6):
            case = base.but(side=side, options=options, target_accuracy=target, steps=100, lr=lr)
            if side == "ours" and lr == quickstart.optim.lr:
                result = whole | {"reached": True}
            else:
                result = bench.must_run(case.but(give_up_after=best.get(side, 4 * best["ours"])))
            if result["reached"]:
                best[side] = min(result["seconds"], best.get(side, result["seconds"]))
            accuracies = " ".join(f"{accuracy:.1%}" for accuracy in result["accuracies"])
            rows.append(
                [side, str(lr), result["reached"], int(result["steps"]), result["seconds"], accuracies]
            )
    header = ["Side", "lr", "Got there", "Steps", "Seconds", "Accuracy every 4 steps"]
    print_table(f"Seconds to the quickstart's final accuracy, {target:.1%}", header, rows)
    print(
        f"\n{best['trl'] / best['ours']:.2f} times TRL's speed."
        if "trl" in best
        else "\nOver 4 times TRL's speed."
    )


def growth(bench: Bench, base: Case) -> None:
    small = base.but(prompts=1, max_tokens=102, full_length=True)
    cases = {
        "1 × 8 × 102 tokens": small,
        "1,024 tokens": small.but(max_tokens=1024),
        "10 prompts": small.but(prompts=10),
        "sync_interval 10, 10 steps": small.but(sync_interval=10, steps=10),
    }
    first, rows = bench.must_run(small), []
    for name, case in cases.items():
        result = bench.must_run(case)
        ratios = [result[key] / first[key] for key in ("seconds", "flops")]
        rows.append(
            [name, result["seconds"], *ratios, f"{result['peak_gib']:.2f}", f"{result['budget_gib']:.2f}"]
        )
    print_table("Growth", ["Workload", "Seconds", "Time ×", "Arithmetic ×", "Peak GiB", "Budget GiB"], rows)


def tricks(bench: Bench, base: Case) -> None:
    small = base.but(prompts=2, max_tokens=48)
    # Two tricks do nothing on `small`, where every group has signal and no completion ends early.
    usual = {"nothing": small} | dict.fromkeys(TRICKS, small) | {"the tuned path": small}
    usual["skipping groups without signal"] = small.but(reward="math")
    usual["dropping finished sequences"] = small.but(data="arithmetic")
    off = {name: case.but(without=name) if name in TRICKS else case for name, case in usual.items()}
    off["the tuned path"] = small.but(options={"speed.path": "plain"})

    # Whole rounds and the best of each case, since a shared machine's speed drifts by more than most tricks gain.
    rounds = [
        {name: [bench.must_run(case.but(trial=trial)) for case in (usual[name], off[name])] for name in usual}
        for trial in range(_ROUNDS)
    ]
    rows = []
    for name in usual:
        with_it, without = (min((done[name][side] for done in rounds), key=per_step) for side in (0, 1))
        slowdown = f"{without['seconds'] / with_it['seconds']:.2f}"
        rows.append([name, without["sampling"], without["learning"], slowdown, f"{without['peak_gib']:.2f}"])
    print_table(
        f"A step of 2 × 8 × 48 tokens without each trick, best of {_ROUNDS}",
        ["Without", "Sampling", "Learning", "Time ×", "Peak GiB"],
        rows,
    )


SECTIONS: dict[str, Callable[[Bench, Case], None]] = {
    "tuning": tuning,
    "signal": _versus("Every group has signal, on-policy", steps=2),
    "stale": _versus("Every group has signal, sync_interval 4", steps=4, sync_interval=4),
    "math": _versus("The math reward, on-policy", steps=8, reward="math"),
    "race": race,
    "long": _versus("1 × 8 completions of 1,024 tokens", prompts=1, max_tokens=1024, full_length=True),
    "growth": growth,
    "tricks": tricks,
    "quick": quick,
}
