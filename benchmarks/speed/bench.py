"""Run cases one at a time, each in its own process, and remember the results so that a run can be resumed."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.speed.case import Case

Result = dict[str, Any]


class Bench:
    def __init__(self, results_file: Path | None) -> None:
        self.file = results_file
        lines = results_file.read_text().splitlines() if results_file and results_file.exists() else []
        self.known = {json.dumps(row["case"]): row["result"] for row in map(json.loads, lines)}

    def run(self, case: Case, timeout: float | None = None) -> Result:
        """A case that fails or runs out of time gives `{"failed": why}`."""
        key = json.dumps(dataclasses.asdict(case))
        if key not in self.known:
            changed = {
                k: v for k, v in dataclasses.asdict(case).items() if v != getattr(Case(), k) and k != "data"
            }
            print(f"running {changed}", file=sys.stderr, flush=True)
            self.known[key] = _in_own_process(case.side, key, timeout)
            print(f"  {self.known[key]}", file=sys.stderr, flush=True)
            if self.file:
                self.file.parent.mkdir(parents=True, exist_ok=True)
                with self.file.open("a") as file:
                    file.write(json.dumps({"case": json.loads(key), "result": self.known[key]}) + "\n")
        return self.known[key]

    def must_run(self, case: Case) -> Result:
        result = self.run(case)
        if "failed" in result:
            sys.exit(f"A case failed: {result['failed']}\nRemove its line from {self.file} to try it again.")
        return result


def _in_own_process(side: str, case: str, timeout: float | None) -> Result:
    module = f"benchmarks.speed.{'ours' if side == 'ours' else 'peer'}"
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        try:
            process = subprocess.run(
                [sys.executable, "-m", module, case, result], capture_output=True, text=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            return {"failed": f"stopped after {timeout:.0f} s"}
        if not result.exists():
            return {
                "failed": (process.stderr.strip().splitlines() or [f"exit {process.returncode}"])[-1][:200]
            }
        return json.loads(result.read_text())


def per_step(result: Result, part: str = "seconds") -> float:
    return result[part] / result["steps"]


def matmul_peak() -> float:
    """FLOP/s of the best kernel and dtype that this machine has, on large square matrices."""
    import torch
    from torch.utils.benchmark import Timer

    from offbeat.models.hardware import choose_device, choose_dtype, has_onednn

    device = choose_device("auto")
    size, dtype = 8192 if device.type == "cuda" else 2048, choose_dtype("auto", device)
    kernels = ["x @ x"]
    if device.type == "cpu" and has_onednn(dtype):
        kernels.append("torch.ops.mkldnn._linear_pointwise(x, x, None, 'none', [], '')")
    names = {"torch": torch, "x": torch.randn(size, size, device=device, dtype=dtype)}
    timers = [Timer(kernel, globals=names, num_threads=torch.get_num_threads()) for kernel in kernels]
    return 2 * size**3 / min(min(timer.blocked_autorange(min_run_time=2).times) for timer in timers)


def print_table(title: str, header: list[str], rows: list[list[Any]]) -> None:
    cells = [[f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *cells]:
        print(f"| {' | '.join(row)} |", flush=True)
