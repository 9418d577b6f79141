"""Time offbeat on a case: ordinary training, with its default metrics and its run folder."""

import contextlib
import dataclasses
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.speed.case import Case, peak_gib, serve
from benchmarks.speed.race import Judge
from benchmarks.speed.tricks import TRICKS
from offbeat.config import Config
from offbeat.models import Policy, estimate_memory, load_model
from offbeat.runs import Run
from offbeat.trainer import launch, workers
from offbeat.trainer.progress import Progress


class Measured(Exception):
    """Ends the run before it saves its weights, which neither side is timed on."""


class Watcher(Progress):
    """Times each step from outside the loop, so that writing its logs counts too."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case
        self.judge = Judge(case) if case.target_accuracy is not None else None
        self.seconds = 0.0

    def load(self, *arguments: Any) -> Policy:
        self.policy = load_model(*arguments)
        if self.case.full_length:
            self.policy.end_tokens = frozenset()
        return self.policy

    def on_step(self, metrics: dict[str, Any]) -> None:
        self.seconds += time.monotonic() - self.started
        steps = metrics["step"] + 1
        over = self.judge and self.judge.is_over(steps, self.seconds, self.policy.parameters)
        if over or steps == self.case.steps:
            raise Measured
        self.started = time.monotonic()


def needed_flops(run: Run, policy: Policy) -> float:
    """The products that the job cannot avoid: each prompt once, and no learning on groups without signal."""
    shape = policy.architecture
    head = shape.vocab_size * shape.hidden_size
    body = sum(m.weight.numel() for m in policy.model.base_model.modules() if isinstance(m, torch.nn.Linear))
    attention = 2 * shape.num_hidden_layers * shape.hidden_size  # per pair of tokens
    groups: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for row in run.rollouts():
        groups.setdefault((row["step"], row["group"]), []).append(row)
    total = 0.0
    for rows in groups.values():
        prompt, lengths = len(rows[0]["prompt_ids"]), [len(row["token_ids"]) for row in rows]
        pairs = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in lengths)
        forward = 2 * (body * (prompt + sum(lengths)) + head * sum(lengths) + attention * pairs)
        total += forward * (4 if len({row["reward"] for row in rows}) > 1 else 1)
    return total


def _budget(config: Config, run: Run, policy: Policy) -> float:
    longest = max(len(row["prompt_ids"]) for row in run.rollouts())
    return estimate_memory(config, policy.architecture, longest)["total"]


def measure(case: Case) -> dict[str, Any]:
    watcher = Watcher(case)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        config = dataclasses.replace(case.config(), output=str(Path(folder, "run")))
        stack.enter_context(patch.object(workers, "load_model", watcher.load))
        if case.without:
            stack.enter_context(TRICKS[case.without]())
        with contextlib.suppress(Measured):
            launch.start(config, watcher)
        run = Run(Path(folder, "run"))
        metrics = run.metrics
        return {
            "steps": len(metrics),
            "seconds": watcher.seconds,
            **{
                part: sum(m[f"seconds/{part}"] for m in metrics)
                for part in ("sampling", "reward", "learning")
            },
            "tokens": sum(m["tokens"] for m in metrics),
            "signal": sum(m["signal_fraction"] for m in metrics) / len(metrics),
            "peak_gib": peak_gib(),
            "budget_gib": _budget(config, run, watcher.policy),
            "flops": needed_flops(run, watcher.policy),
            "dtype": str(watcher.policy.dtype),
        } | (
            {"reached": watcher.judge.reached, "accuracies": watcher.judge.accuracies}
            if watcher.judge
            else {}
        )


if __name__ == "__main__":
    serve(measure)
