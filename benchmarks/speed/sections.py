"""Each section runs its cases and prints their figures."""

import functools
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.speed import workloads
from benchmarks.speed.bench import Bench, per_step, print_table, succeeded
from benchmarks.speed.case import WAIT, Case, Result
from benchmarks.speed.hybrid import hybrid
from benchmarks.speed.tuning import PAGED, PASS, PURE_BF16, SMALL, describe, on_trl, tune

_DECODING = [(32, 96), (128, 96), (8, 1024)]  # the rows, and the tokens in a completion


def _sides(bench: Bench, title: str, case: Case, trl: Case | None = None) -> None:
    """Time whole steps on our side and perhaps on TRL, and print where the time went."""
    cases = {"offbeat": case} | ({"TRL": trl} if trl else {})
    results = {side: bench.run(one) for side, one in cases.items()}
    rows = [
        [
            f"TRL ({describe(trl.options)})" if side == "TRL" else side,
            len(result["steps"]),
            *(per_step(result, part) for part in ("seconds", "sampling", "reward", "learning")),
            round(per_step(result, "tokens")),
            f"{per_step(result, 'signal'):.0%}",
            f"{result['peak_gib']:.2f}",
            f"{per_step(result) / per_step(results['offbeat']):.2f}",
        ]
        for side, result in results.items()
    ]
    header = [
        "Side",
        "Steps",
        "s/step",
        "Sampling",
        "Reward",
        "Learning",
        "Tokens/step",
        "Groups with signal",
    ]
    print_table(title, [*header, "Peak GiB", "Time ÷ ours"], rows)


def decoding(bench: Bench, base: Case, sizes: Sequence[tuple[int, int]] = _DECODING) -> None:
    figures = []
    for rows, tokens in sizes:
        found = bench.run(workloads.decoding(base, rows, tokens))
        ratio = found["step"] / found["floor"]
        figures.append([rows, tokens, 1000 * found["floor"], 1000 * found["step"], f"{ratio:.2f}"])
    print_table("A decoding step", ["Rows", "Tokens", "Floor, ms", "offbeat, ms", "offbeat ÷ floor"], figures)


def tuning(bench: Bench, base: Case) -> None:
    best, rows = tune(bench, base)
    print_table("TRL's settings, on 2 × 8 × 32", ["Settings", "Seconds", "Peak GiB"], rows)
    print(f"\nTRL runs with {describe(best)}.")


def signal(bench: Bench, base: Case) -> None:
    case = base.but(steps=2)
    _sides(bench, "4 × 8 × 96, every group has signal", case, on_trl(case, tune(bench, base)[0]))


def math(bench: Bench, base: Case) -> None:
    case = base.but(steps=8, reward="math")
    trl = on_trl(case.but(steps=2), tune(bench, base)[0])  # Its time does not depend on the rewards.
    _sides(bench, "4 × 8 × 96, the `math` reward", case, trl)


def long(bench: Bench, base: Case) -> None:
    case = base.but(prompts=1, max_tokens=1024, full_length=True)
    # One completion is already a long pass, and only `generate` can be made to ignore the end token.
    _sides(bench, "1 × 8 × 1,024", case, on_trl(case, tune(bench, base)[0] | {PASS: 1, PAGED: False}))


def system(bench: Bench, base: Case) -> None:
    _sides(bench, "16 × 8 × 32 after a shared 2,000-token system message", workloads.system_message(base))


def prompt(bench: Bench, base: Case) -> None:
    _sides(bench, "1 × 8 × 32 after a 4,000-token prompt", workloads.long_prompt(base))


def waiting(bench: Bench, base: Case) -> None:
    case = workloads.mixed_lengths(base)
    without, with_wait = (bench.run(case.but(reward=reward))["steps"] for reward in ("constant", "waiting"))
    rows = []
    for index, pair in enumerate(zip(without, with_wait, strict=True)):
        fast, slow = (step["seconds"] - step["learning"] for step in pair)
        hidden = 1 - (slow - fast) / (WAIT * case.prompts)
        rows.append([index + 1, fast, slow, f"{hidden:.0%}", " ".join(map(str, pair[1]["group_ends"]))])
    title = f"A reward that waits {WAIT} s for each of {case.prompts} groups"
    print_table(title, ["Step", "Without the wait, s", "With it, s", "Hidden", "Groups ended at token"], rows)


def startup(bench: Bench, base: Case) -> None:
    case = base.but(prompts=1, max_tokens=4)

    def measure() -> Result:
        seconds: dict[str, list[float]] = {"none": [], "empty": [], "filled": []}
        with tempfile.TemporaryDirectory() as cache:
            # The first run also warms the disk's cache. The short runs are repeated, as 3 s is close to their noise.
            for way in ("none", "empty", "filled", "none", "filled"):
                result = succeeded(
                    bench.in_own_process(case.but(kernels=way != "none"), NUMBA_CACHE_DIR=cache)
                )
                seconds[way].append(result["ended_at"] - result["started_at"])
            files = len(list(Path(cache).rglob("*.nbc")))
        return {way: min(times) for way, times in seconds.items()} | {"files": files}

    result = bench.remember(bench.key(case) | {"section": "startup"}, measure)
    header = ["No kernels", "An empty cache", "A filled cache", "Kernels in the cache"]
    figures = [result[name] for name in ("none", "empty", "filled", "files")]
    print_table("Seconds from the start of the process to the end of a step of 1 × 8 × 4", header, [figures])


def _batched_bench(file: Path, rows: int, tokens: int, threads: int, flash: str) -> Result:
    context = rows * -(-(workloads.PROMPT_TOKENS + tokens + 1) // 256) * 256  # It rounds each row up to 256.
    options = {"-m": file, "-c": context, "-npp": workloads.PROMPT_TOKENS, "-ntg": tokens, "-npl": rows}
    options |= {"-t": threads, "-tb": threads, "-fa": flash, "--output-format": "jsonl"}
    # With -pps it reads the prompt once and copies its cache, which shortens only the part that is not timed.
    command = ["llama-batched-bench", "-pps", *(str(part) for pair in options.items() for part in pair)]
    process = subprocess.run(command, capture_output=True, text=True)
    lines = [line for line in process.stdout.splitlines() if line.startswith("{")]
    return succeeded(json.loads(lines[-1]) if lines else {"failed": process.stderr[-3000:]})


def llama(bench: Bench, base: Case) -> None:
    if not (bench.gguf_files and shutil.which("llama-batched-bench")):
        print(
            "\nllama.cpp is left out. It needs llama-batched-bench on PATH, and a 16-bit file named in GGUF."
        )
        return
    ways, figures = [(file, flash) for file in bench.gguf_files for flash in ("on", "off")], []
    for rows, tokens in _DECODING:
        ours, theirs = rows / bench.run(workloads.decoding(base, rows, tokens))["step"], []
        for file, flash in ways:
            sizes = {"rows": rows, "tokens": tokens, "threads": bench.threads, "flash": flash}
            key = {"side": "llama.cpp", "file": str(file)} | sizes
            theirs.append(bench.remember(key, functools.partial(_batched_bench, file, **sizes))["speed_tg"])
        figures.append([rows, tokens, *map(round, [ours, *theirs]), f"{ours / max(theirs):.2f}"])
    names = [f"{file.name}, flash attention {flash}" for file, flash in ways]
    header = ["Rows", "Tokens", f"offbeat, {base.dtype}", *names, "offbeat ÷ their best"]
    print_table("Decoded tokens a second, beside llama.cpp, which draws no tokens", header, figures)
    print("\nThis is fair only to a llama.cpp that was built for this CPU. A portable build may lack AVX.")


def stale(bench: Bench, base: Case) -> None:
    case = base.but(steps=4, sync_interval=4)
    _sides(
        bench, "4 × 8 × 96, every group has signal, sync_interval 4", case, on_trl(case, tune(bench, base)[0])
    )


def growth(bench: Bench, base: Case) -> None:
    small = base.but(prompts=1, max_tokens=102, full_length=True)
    cases = {
        "1 × 8 × 102 tokens": small,
        "1,024 tokens": small.but(max_tokens=1024),
        "10 prompts": small.but(prompts=10),
        "sync_interval 10, 10 steps": small.but(sync_interval=10, steps=10),
    }
    first, rows = per_step(bench.run(small)), []
    for name, case in cases.items():
        result = bench.run(case)
        seconds = per_step(result) * case.steps
        rows.append([name, seconds, seconds / first, f"{result['peak_gib']:.2f}"])
    print_table("Ten times the work", ["Workload", "Seconds", "Time ×", "Peak GiB"], rows)


def episodes(bench: Bench, base: Case) -> None:
    found = bench.run(base.but(side="episodes", data=""))
    parts = ["compute", "slowest", "asleep", "together"]
    header = ["All, with no sleep", "The slowest, alone", "Its sleep", "All"]
    print_table("32 episodes of four turns, in seconds", header, [[found[part] for part in parts]])
    print(
        f"\nIn an episode of eight turns, {found['computed']} tokens were computed, and {found['exist']} exist."
    )


def _recipe(bench: Bench, case: Case) -> None:
    options = {PASS: 2} | (PURE_BF16 if case.dtype == "bfloat16" else {})  # what `tuning` finds on a CPU
    _sides(bench, f"A step of `{case.recipe}`", case, on_trl(case, options))


def lookup(bench: Bench, base: Case) -> None:
    _recipe(bench, base.but(recipe="lookup", data=""))


def sql(bench: Bench, base: Case) -> None:
    if not bench.geoquery:
        print("\n`sql` is left out. It needs GeoQuery's folder, named in GEOQUERY.")
        return
    files = {"data.train": "train.jsonl", "reward.database": "geography.sqlite"}
    paths = {key: str(bench.geoquery.resolve() / name) for key, name in files.items()}
    # TRL takes very long over a whole batch. A quarter favours it, since we read the schema only once a step.
    _recipe(bench, base.but(recipe="sql", data="", changes=paths | {"rollout.prompts": 8}))


def quick(bench: Bench, base: Case) -> None:
    decoding(bench, base, _DECODING[:2])
    _sides(bench, "4 × 8 × 96, every group has signal", base)
    small, guess = base.but(**SMALL), {PASS: 8} | (PURE_BF16 if base.dtype == "bfloat16" else {})
    _sides(
        bench,
        "2 × 8 × 32, every group has signal, with TRL's settings not tuned",
        small,
        on_trl(small, guess),
    )


Section = Callable[[Bench, Case], None]
SECTIONS: dict[str, Section] = {
    one.__name__: one
    for one in (
        decoding,
        tuning,
        signal,
        math,
        long,
        system,
        prompt,
        hybrid,
        waiting,
        episodes,
        lookup,
        sql,
        startup,
        llama,
    )
}
EXTRA: dict[str, Section] = {one.__name__: one for one in (stale, growth, quick)}
