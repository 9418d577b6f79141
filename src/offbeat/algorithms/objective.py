"""Turns the `algorithm` section into its two halves: the advantages of rewards, and the loss of tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from offbeat.algorithms import advantages, masks
from offbeat.algorithms.loss import Loss
from offbeat.algorithms.own import bind, own_functions
from offbeat.config import Algorithm
from offbeat.records import Group
from offbeat.samples import TrainSample
from offbeat.seeds import derive_seed

_MASKS: dict[str, Callable[..., Tensor]] = {
    "none": masks.one,
    "one-side": masks.one_side,
    "two-side": masks.two_side,
    "ring": masks.ring,
}
_WEIGHTS: dict[str, Callable[..., Tensor]] = {
    "one": masks.one,
    "ratio": masks.importance,
    "capped-ratio": masks.capped_importance,
}


Parts = Mapping[str, float | None]  # one completion's rewards by name


class Objective:
    """An objective is what a preset means: how rewards become `advantages`, and the `loss` that they go into."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm, self._own = algorithm, own_functions(algorithm)
        same = ("drift_coef", "likelihood_coef", "kl_coef", "entropy_coef", "score_centering")
        self.loss = Loss(
            self._own.get("weight") or bind(_WEIGHTS[str(algorithm.weight)], vars(algorithm)),
            self._own.get("mask") or bind(_MASKS[str(algorithm.mask)], vars(algorithm)),
            algorithm.ratio == "sequence",
            **{key: getattr(algorithm, key) for key in same},
        )

    @property
    def uses_old_logprobs(self) -> bool:
        return (
            self.algorithm.mask != "none" or self.algorithm.weight != "one" or self.algorithm.drift_coef > 0
        )

    def advantages(
        self,
        rewards: Sequence[Sequence[float | None]],
        seed: int = 0,
        lengths: Sequence[Sequence[int]] = (),
        parts: Sequence[Sequence[Parts]] = (),
    ) -> list[list[float]]:
        """Compute a step's advantages. A reward of None gets 0 and stays out of the baseline.

        All are [groups][completions]. `lengths` and `parts` come together, for a user's own advantage.
        """
        by_group = []
        for index, group in enumerate(rewards):
            scored = [place for place, reward in enumerate(group) if reward is not None]
            values = torch.tensor([group[place] for place in scored], dtype=torch.float64)
            details = _details(lengths[index], parts[index], scored) if lengths and self._own else {}
            by_group.append(self._advantage(values, derive_seed(seed, index), details) if scored else values)
        flat = torch.cat(by_group)
        if self.algorithm.advantage == "batch-standardised":
            flat = self._over_std(flat)
        found = iter(flat.tolist())
        return [[0.0 if reward is None else next(found) for reward in group] for group in rewards]

    def _advantage(self, rewards: Tensor, seed: int, details: dict[str, Any]) -> Tensor:
        match self.algorithm.advantage:
            case "none":
                return torch.zeros_like(rewards)
            case "mean" | "batch-standardised":
                return advantages.centred(rewards)
            case "standardised":
                return self._over_std(advantages.centred(rewards))
            case "leave-one-out":
                return advantages.leave_one_out(rewards)
            case "red-weight":
                return advantages.red_weight(rewards, self.algorithm.tau)
            case "red-drop":
                return advantages.red_drop(rewards, seed)
            case _:
                return self._own["advantage"](rewards, **details).double()

    def _over_std(self, values: Tensor) -> Tensor:
        return advantages.over_std(values, self.algorithm.std == "sample", self.algorithm.std_eps)

    def train_samples(
        self, groups: Sequence[Group], max_tokens: int, temperature: float, seed: int
    ) -> list[TrainSample]:
        """List what the learner must compute for a step. N also counts the completions that it can skip."""
        found = self.advantages(
            [group.rewards for group in groups],
            seed,
            [[one.length for one in group.trajectories] for group in groups],
            [[one.score.parts for one in group.trajectories] for group in groups],
        )
        counted = [
            (trajectory, advantage)
            for group, values in zip(groups, found, strict=True)
            for trajectory, advantage in zip(group.trajectories, values, strict=True)
            if not (self.algorithm.skip_truncated and trajectory.truncated)
        ]
        divisors = normalisers(self.algorithm.normaliser, [one.length for one, _ in counted], max_tokens)
        return [
            segment.train_sample(advantage=advantage, weight=1 / max(divisor, 1), temperature=temperature)
            for (trajectory, advantage), divisor in zip(counted, divisors, strict=True)
            if advantage != 0 or not self.loss.needs_advantage
            for segment in trajectory.written
        ]


def _details(lengths: Sequence[int], parts: Sequence[Parts], scored: list[int]) -> dict[str, Any]:
    """Give what a user's advantage may ask for beside a group's rewards. A part that does not apply is NaN."""

    def column(values: Sequence[float | None]) -> Tensor:
        return torch.tensor(
            [torch.nan if values[i] is None else values[i] for i in scored], dtype=torch.float64
        )

    names = dict.fromkeys(name for place in scored for name in parts[place])
    return {"lengths": column(lengths), "parts": {n: column([one.get(n) for one in parts]) for n in names}}


def normalisers(kind: str, lengths: Sequence[int], max_tokens: int) -> list[int]:
    """Give N for each completion. Lengths [1, 3] and `max_tokens` 5 give [4, 4], [2, 6] or [10, 10]."""
    if kind == "completions":
        return [len(lengths) * length for length in lengths]
    return [sum(lengths) if kind == "tokens" else len(lengths) * max_tokens] * len(lengths)
