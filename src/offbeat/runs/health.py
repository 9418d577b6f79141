"""These checks read a run's metrics and warn in plain words when training goes wrong.

A step of four prompts is very noisy, so each check waits for enough evidence before it speaks.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from offbeat.config import Config

Rows = list[dict[str, Any]]

_MANY_FAILURES = 0.25  # as a share of completions
_COLLAPSE_ADVICE = (
    "Lower optim.lr, bring schedule.sync_interval, sync_offset or max_staleness down, "
    "or choose an algorithm with a mask, such as rec-oneside-nois."
)


@dataclass(frozen=True)
class Finding:
    """A finding is a warning that held at some time in a run, worded as it was the last time that it held."""

    kind: str
    message: str
    first_step: int
    last_step: int
    holds_at_end: bool


def diagnose(metrics: Rows, config: Config) -> dict[str, str]:
    """Returns the warnings that hold after the last of these steps, by kind."""
    warnings = {
        "collapse": _collapse(metrics, config),
        "failures": _failures(metrics, config),
        "tool_errors": _tool_errors(metrics),
        "unused_tools": _unused_tools(metrics, config),
        "no_signal": _no_signal(metrics, config),
        "one_answer": _one_answer(metrics, config),
        "truncation": _truncation(metrics, config),
        "sampler_gap": _sampler_gap(metrics, config),
    }
    return {kind: message for kind, message in warnings.items() if message}


def review(metrics: Rows, evals: Rows, config: Config) -> list[Finding]:
    """Returns every warning that held during a run, whether or not it still does."""
    stride = 1 + len(metrics) // 400  # `diagnose` reads the whole past, so asking at every step is quadratic
    ends = [end for end in range(1, len(metrics) + 1) if end <= 40 or (len(metrics) - end) % stride == 0]
    findings: dict[str, Finding] = {}
    for end in ends:
        step = metrics[end - 1]["step"]
        for kind, message in diagnose(metrics[:end], config).items():
            first_step = findings[kind].first_step if kind in findings else step
            findings[kind] = Finding(kind, message, first_step, step, holds_at_end=end == len(metrics))
    if "collapse" not in findings and (fall := accuracy_collapse(evals)):
        findings["collapse"] = fall
    return list(findings.values())


def _collapse(metrics: Rows, config: Config) -> str | None:
    """Warns if the reward has lost half of its best level, and by far more than noise."""
    rewards = _finite_values(metrics, "reward")
    width = max(10, math.ceil(64 / config.rollout.prompts))
    earlier = [rewards[start : start + width] for start in range(0, len(rewards) - 2 * width + 1, width // 2)]
    if not earlier:
        return None
    best, latest = max(earlier, key=sum), rewards[-width:]
    peak, now = fmean(best), fmean(latest)
    if peak - now <= abs(peak) / 2:
        return None
    # The best of many windows is also a lucky one, hence the larger of two estimates and the wide margin.
    variance = max(_step_variance(best) + _step_variance(latest), 2 * _step_variance(rewards))
    if peak - now <= 5 * math.sqrt(variance / width):
        return None
    return f"Training has collapsed: the mean reward fell from {peak:.3g} to {now:.3g}. {_COLLAPSE_ADVICE}"


def accuracy_collapse(evals: Rows) -> Finding | None:
    """Finds a collapse in eval accuracy, which an offline run's reward hides: the reference model earns it."""
    for key, now in evals[-1].items() if evals else ():
        if key.endswith("/accuracy") and now is not None:
            best = max(evals, key=lambda row: row.get(key) or 0)
            if now < best[key] / 2 and evals[-1].get(f"{key}_high", 1) < best.get(f"{key}_low", 0):
                message = f"Training has collapsed: {key} fell from {best[key]:.3g} to {now:.3g}."
                step = evals[-1]["version"] - 1
                return Finding("collapse", f"{message} {_COLLAPSE_ADVICE}", step, step, holds_at_end=True)
    return None


def _failed_share(metrics: Rows, config: Config) -> float:
    counts, size = _latest(metrics, "reward_errors", 10), config.rollout.prompts * config.rollout.group_size
    return min(fmean(counts or [0]) / size, 1)  # refills can make a step larger


def _failures(metrics: Rows, config: Config) -> str | None:
    if len(metrics) < min(3, config.steps) or (share := _failed_share(metrics, config)) < _MANY_FAILURES:
        return None
    return (
        f"Many failures: an episode or a reward failed on {share:.0%} of recent completions. `error` in the run's "
        "rollouts has each cause. Have your code answer a bad move with a message or a reward, or raise the limit "
        "that episodes reach."
    )


def _tool_errors(metrics: Rows) -> str | None:
    calls, errors = (_latest(metrics, f"tools/{key}", 10) for key in ("calls", "errors"))
    if sum(map(bool, calls)) < 3 or (share := sum(errors) / sum(calls)) < 0.8:
        return None
    return (
        f"The tools hardly work: {share:.0%} of recent calls got an error, which only the model reads. "
        "The results that start with `Error:` in the run's rollouts show whether the tool or the call is at fault."
    )


def _unused_tools(metrics: Rows, config: Config) -> str | None:
    size = config.rollout.prompts * config.rollout.group_size
    calls = _latest(metrics, "tools/calls", max(10, math.ceil(64 / size)))
    if not (config.tools or config.environment) or len(calls) * size < 64 or fmean(calls) >= 0.05:
        return None
    return (
        f"The model hardly calls its tools: {round(sum(calls) * size)} calls in the last {len(calls) * size} "
        "episodes, so it cannot learn to use them. Take a model that was trained to call tools, show a worked "
        "call in the prompt, or warm up with algorithm=sft."
    )


def _no_signal(metrics: Rows, config: Config) -> str | None:
    """Warns if hardly any group has rewards that differ.

    At the start, when a warning saves the most time, one lucky group in 16 does not put it off.
    """
    prompts = config.rollout.prompts
    width = max(10, math.ceil(160 / prompts))
    shares = _latest(metrics, "signal_fraction", width)
    if not shares or config.algorithm.is_supervised or config.teacher:
        return None
    waited = len(shares) * prompts >= 16 or len(metrics) >= config.steps or config.rollout.group_size == 1
    if not waited or fmean(shares) > (1 / 16 if len(shares) < width else 0.01):
        return None
    if config.data.rollouts:
        advice = "data.rollouts needs better and worse completions, of one prompt or of prompts that have only one."
    elif config.rollout.group_size == 1:
        advice = "A group of one has nothing to compare with: raise rollout.group_size."
    elif _failed_share(metrics, config) >= _MANY_FAILURES:
        advice = "Many completions fail: read `error` in the run's rollouts, and mend that first."
    elif (rewards := _latest(metrics, "reward", width)) and fmean(rewards) >= 0.95 * config.correct_at:
        advice = "The model already solves these problems: give data.train harder ones, or lower steps."
    else:
        advice = (
            "Read some completions to check that the reward recognises right answers. Then raise "
            "rollout.group_size or rollout.temperature, or give data.train easier problems. If the model never earns a "
            "reward, warm it up with algorithm=sft on worked answers, and then train with model=THAT_RUN."
        )
    return (
        f"No learning signal: in {1 - fmean(shares):.0%} of recent groups every completion "
        f"got the same reward, and such groups teach nothing. {advice}"
    )


def _one_answer(metrics: Rows, config: Config) -> str | None:
    """Warns if different prompts get one and the same answer, although that is not always right."""
    width = max(5, math.ceil(32 / config.rollout.prompts))
    shares, rewards = (_latest(metrics, key, width) for key in ("same_answer_fraction", "reward"))
    if config.rollout.prompts < 2 or len(shares) < width or fmean(shares) < 0.95:
        return None
    if not rewards or fmean(rewards) >= 0.99 * config.correct_at:
        return None
    return (
        f"The answers have collapsed to one label: {fmean(shares):.0%} of each recent step's completions are the "
        "same, whatever the prompt. Balance the labels in data.train, lower optim.lr, or warm up with algorithm=sft."
    )


def _truncation(metrics: Rows, config: Config) -> str | None:
    shares = _latest(metrics, "truncated_fraction", 10)
    if not shares or fmean(shares) < (0.5 if len(shares) >= 5 else 0.9):
        return None
    key = (
        "turn_tokens"
        if fmean(_latest(metrics, "stop/turn_tokens", 10) or [0]) > fmean(shares) / 2
        else "max_tokens"
    )
    return (
        f"Heavy truncation: {fmean(shares):.0%} of recent completions were cut off at "
        f"{getattr(config.rollout, key)} tokens, perhaps before their answer. "
        f"Raise rollout.{key}, or set rollout.stop if the model runs on after answering."
    )


def _sampler_gap(metrics: Rows, config: Config) -> str | None:
    gaps = _latest(metrics, "sampler_gap", 5)
    if not gaps or fmean(gaps) < 0.1:  # bfloat16 rounding alone gives 0.01 to 0.03
        return None
    if config.data.rollouts:
        return (
            f"The log-probs in data.rollouts differ from the starting model's by {fmean(gaps):.2g} per token, so other "
            "weights or another temperature sampled them. Set rollout.temperature to theirs, or remove logprobs "
            "from the file, and they are taken from the starting model."
        )
    return (
        f"Large sampler gap: with the same weights, the sampler's and the learner's log-probs differ by "
        f"{fmean(gaps):.2g} per token, which distorts ratios and masks. "
        "Set dtype=float32, and if the gap stays, speed.path=plain."
    )


def _finite_values(rows: Iterable[dict[str, Any]], key: str) -> list[float]:
    return [value for row in rows if (value := row.get(key)) is not None and math.isfinite(value)]


def _latest(metrics: Rows, key: str, count: int) -> list[float]:
    measured = (row for row in reversed(metrics) if row.get(key) is not None)
    return _finite_values(itertools.islice(measured, count), key)


def _step_variance(values: list[float]) -> float:
    """Estimates the variance of one step from differences between neighbours, so that a trend does not count."""
    return fmean([(after - before) ** 2 for before, after in itertools.pairwise(values)]) / 2
