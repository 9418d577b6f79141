"""Runs cases one at a time, each in its own process, and remembers the results so that a run can be resumed."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.case import Case, Result

ROOT = Path(__file__).resolve().parents[2]
_MODULES = {"ours": "ours", "trl": "peer", "episodes": "episodes"}


class Bench:
    def __init__(
        self, results_file: Path | None, scratch: Path, gguf_files: list[Path], geoquery: Path | None
    ) -> None:
        self.file, self.scratch, self.gguf_files, self.geoquery = results_file, scratch, gguf_files, geoquery
        self.threads, self.commit = torch.get_num_threads(), source_commit()
        lines = results_file.read_text().splitlines() if results_file and results_file.exists() else []
        self.known = {json.dumps(row["case"]): row["result"] for row in map(json.loads, lines)}

    def run(self, case: Case, trial: bool = False, timeout: float | None = None) -> Result:
        """Measure a case unless it is known. A failure ends the benchmark, unless the case is only a trial."""

        def measure() -> Result:
            result = self.in_own_process(case, timeout)
            return result if trial else succeeded(result)

        return self.remember(self.key(case), measure)

    def key(self, case: Case) -> dict[str, Any]:
        """Only our side's key holds the commit, so that after a change TRL is not timed again."""
        changed = {name: value for name, value in vars(case).items() if value != getattr(Case(), name)}
        version = None if case.side == "trl" else self.commit
        return {"side": case.side, "version": version, "threads": self.threads} | changed

    def remember(self, key: dict[str, Any], measure: Callable[[], Result]) -> Result:
        text = json.dumps(key)
        if text not in self.known:
            print("running", *(f"{k}={v!s:.100}" for k, v in key.items()), file=sys.stderr, flush=True)
            self.known[text] = measure()
            if self.file:
                self.file.parent.mkdir(parents=True, exist_ok=True)
                with self.file.open("a") as file:
                    file.write(json.dumps({"case": key, "result": self.known[text]}) + "\n")
        return self.known[text]

    def in_own_process(self, case: Case, timeout: float | None = None, **environment: str) -> Result:
        """Measure a case with a peak memory of its own. If it fails or is too slow, give `{"failed": why}`."""
        path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]))
        file = self.scratch / "result.json"
        file.unlink(missing_ok=True)
        started_at = time.time()
        try:
            process = subprocess.run(
                [sys.executable, "-m", f"benchmarks.speed.{_MODULES[case.side]}", file],
                input=json.dumps(dataclasses.asdict(case)),
                env=os.environ | {"PYTHONPATH": path} | environment,
                capture_output=True,
                text=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            return {"failed": f"stopped after {timeout:.0f} s"}
        if not file.exists():
            return {"failed": process.stderr.strip()[-3000:] or f"exit {process.returncode}"}
        for line in process.stderr.splitlines():
            if "plain path" in line:  # Its figures would otherwise pass for the tuned path's.
                print(f"  {line}", file=sys.stderr, flush=True)
        return json.loads(file.read_text()) | {"started_at": started_at, "process": time.time() - started_at}


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", "-C", ROOT, *arguments])


def source_commit() -> str:
    """Name the last commit that changed src, with a checksum of its code if that has been edited since."""
    commit = _git("log", "-1", "--format=%H", "--", "src").decode()[:7]
    if not _git("status", "--porcelain", "--", "src"):
        return commit
    code = b"".join(file.read_bytes() for file in sorted((ROOT / "src").rglob("*.py")))
    return f"{commit}+{zlib.crc32(code):08x}"


def succeeded(result: Result) -> Result:
    if "failed" in result:
        sys.exit(f"A case failed, and the next run will try it again:\n{result['failed']}")
    return result


def per_step(result: Result, part: str = "seconds") -> float:
    return statistics.mean(step[part] for step in result["steps"])


def print_table(title: str, header: list[str], rows: list[list[Any]]) -> None:
    cells = [[f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *cells]:
        print(f"| {' | '.join(row)} |", flush=True)
