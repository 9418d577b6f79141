"""Turns the `algorithm` section into its two halves: the advantages of rewards, and the loss of tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from offbeat.algorithms import advantages, masks, turns
from offbeat.algorithms.loss import Loss
from offbeat.algorithms.own import bind, own_advantages, own_functions
from offbeat.config import Algorithm
from offbeat.records import Group, Trajectory
from offbeat.samples import PerToken, TrainSample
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


Advantage = float | list[float]  # of an episode, or of each turn, or of each token that the model wrote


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
        self, rewards: Sequence[Sequence[float | None]], seed: int = 0, groups: Sequence[Group] = ()
    ) -> list[list[Advantage]]:
        """Compute a step's advantages, as [groups][completions]. A reward of None gets 0, and is in no baseline.

        `groups` has the episodes that earned the rewards, for the advantages that look into them.
        """
        flat: list[Any] = []
        for index, own in enumerate(rewards):
            scored = [place for place, reward in enumerate(own) if reward is not None]
            values = torch.tensor([own[place] for place in scored], dtype=torch.float64)
            episodes = [groups[index].trajectories[place] for place in scored] if groups else []
            if scored and "advantage" in self._own:
                flat += own_advantages(self._own["advantage"], values, episodes)
            elif scored:
                found = self._advantage(
                    values, derive_seed(seed, index), bool(groups) and groups[index].pooled
                )
                flat += self._with_turns(found.tolist(), episodes)
        if self.algorithm.advantage == "batch-standardised":
            flat = self._over_std(torch.tensor(flat, dtype=torch.float64)).tolist()
        in_turn = iter(flat)
        return [[0.0 if reward is None else next(in_turn) for reward in own] for own in rewards]

    def _advantage(self, rewards: Tensor, seed: int, pooled: bool) -> Tensor:
        match self.algorithm.advantage:
            case "none":
                return torch.zeros_like(rewards)
            case "standardised":
                return self._over_std(advantages.centred(rewards))
            case "leave-one-out":
                return advantages.leave_one_out(rewards)
            case "red-weight":
                return advantages.red_weight(rewards, self.algorithm.tau)
            case "red-drop":
                return advantages.red_drop(rewards, seed)
            case _:
                return advantages.leave_one_out(rewards) if pooled else advantages.centred(rewards)

    def _with_turns(self, found: list[float], episodes: Sequence[Trajectory]) -> Sequence[Advantage]:
        if self.algorithm.advantage != "gigpo" or not episodes:
            return found
        pairs = zip(found, turns.turn_advantages(episodes, self.algorithm.discount), strict=True)
        return [[whole + turn for turn in own] for whole, own in pairs]

    def _over_std(self, values: Tensor) -> Tensor:
        return advantages.over_std(values, self.algorithm.std == "sample", self.algorithm.std_eps)

    def train_samples(
        self, groups: Sequence[Group], max_tokens: int, temperature: float, seed: int
    ) -> list[TrainSample]:
        """List what the learner must compute for a step. N also counts the completions that it can skip."""
        found = self.advantages([group.rewards for group in groups], seed, groups)
        counted = [
            (trajectory, advantage)
            for group, values in zip(groups, found, strict=True)
            for trajectory, advantage in zip(group.trajectories, values, strict=True)
            if not (self.algorithm.skip_truncated and trajectory.truncated)
        ]
        divisors = normalisers(self.algorithm.normaliser, [one.length for one, _ in counted], max_tokens)
        return [
            segment.train_sample(advantage=own, weight=1 / max(divisor, 1), temperature=temperature)
            for (trajectory, advantage), divisor in zip(counted, divisors, strict=True)
            for segment, own in zip(trajectory.segments, _by_segment(trajectory, advantage), strict=True)
            if segment.length and (own or not self.loss.needs_advantage)
        ]


def _by_segment(one: Trajectory, advantage: Advantage) -> list[PerToken]:
    if not isinstance(advantage, list):
        return [advantage] * len(one.segments)
    return [row if any(row) else 0.0 for row in turns.by_segment(one, advantage)]


def normalisers(kind: str, lengths: Sequence[int], max_tokens: int) -> list[int]:
    """Give N for each completion. Lengths [1, 3] and `max_tokens` 5 give [4, 4], [2, 6] or [10, 10]."""
    if kind == "completions":
        return [len(lengths) * length for length in lengths]
    return [sum(lengths) if kind == "tokens" else len(lengths) * max_tokens] * len(lengths)
