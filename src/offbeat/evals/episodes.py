"""An evaluation is an episode like any other. Its draws have their own names, so training's stay put."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offbeat.config import Config
from offbeat.envs import Envs, Episode, Sampling
from offbeat.envs.metrics import by_source
from offbeat.evals.statistics import greedy_metrics, reward_floors, sampled_metrics
from offbeat.formats.lines import answer_lines
from offbeat.records import Group, Prompt
from offbeat.seeds import derive_seed


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any] = field(default_factory=dict)
    answers: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by set


def evaluate_sets(
    sets: Mapping[str, Sequence[Prompt]],
    envs: Envs,
    config: Config,
    version: int,
    earlier: Sequence[Mapping[str, Any]] = (),
) -> Episode[Evaluation]:
    """Answer and score every set. `earlier` has the metrics of the run's evaluations so far."""
    samples, max_tokens = config.eval.samples, config.eval.max_tokens or config.rollout.max_tokens

    def solve(name: str, count: int, temperature: float) -> Episode[list[Group]]:
        episodes, truncation = [], config.eval.truncation if temperature else None
        sampling = Sampling.of(config, max_tokens=max_tokens, temperature=temperature, truncation=truncation)
        for index, prompt in enumerate(sets[name]):
            seeds = [derive_seed(config.seed, "eval", name, index, sample) for sample in range(count)]
            episodes.append(envs.rollout(prompt, seeds, sampling, version, evaluating=True))
        return [group for group, _ in (yield episodes)]

    result = Evaluation()
    for name in sets:
        greedy = yield from solve(name, 1, temperature=0.0)
        prefix, latest = f"eval/{name}/floor/", earlier[-1] if earlier else {}
        floors = reward_floors(
            greedy, {k.removeprefix(prefix): latest[k] for k in latest if k.startswith(prefix)}
        )
        measure = functools.partial(greedy_metrics, floors=floors)
        metrics = measure(greedy) | {f"floor/{key}": floor for key, floor in floors.items()}
        rows = list(answer_lines(greedy, greedy=True))
        if name not in config.data.mix:
            metrics |= by_source(greedy, measure)
        if samples > 1:
            sampled = yield from solve(name, samples, config.eval.temperature or config.rollout.temperature)
            metrics |= sampled_metrics(sampled, samples)
            rows += answer_lines(sampled, greedy=False)
        metrics["errors"], result.answers[name] = sum("error" in row for row in rows), rows
        result.metrics.update({f"eval/{name}/{key}": value for key, value in metrics.items()})
    return result
