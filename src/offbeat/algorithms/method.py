"""Applies the functions that the `algorithm` section names to a step's groups."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from offbeat.algorithms import advantages, masks
from offbeat.algorithms.objective import TokenFunction, Tokens, token_loss
from offbeat.config import Algorithm
from offbeat.config.plugins import load_plugin, split_plugin
from offbeat.errors import InputError
from offbeat.records import Completion, Group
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


class Method:
    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self.own_functions = _load_own(algorithm)  # by role
        self._own = _bind_own(self.own_functions, algorithm.options)
        self.mask: TokenFunction = self._own.get("mask") or _bind(
            _MASKS[str(algorithm.mask)], vars(algorithm)
        )
        self.weight: TokenFunction = self._own.get("weight") or _bind(
            _WEIGHTS[str(algorithm.weight)], vars(algorithm)
        )

    @property
    def uses_old_logprobs(self) -> bool:
        return (
            self.algorithm.mask != "none" or self.algorithm.weight != "one" or self.algorithm.drift_coef > 0
        )

    def loss(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        return token_loss(tokens, self.algorithm, self.weight, self.mask)

    def advantages(
        self, rewards: Sequence[Sequence[float | None]], seed: int = 0, groups: Sequence[Group] = ()
    ) -> list[list[float]]:
        """Compute a step's advantages by group. A reward of None gets 0 and stays out of the baseline."""
        scored = [torch.tensor([r for r in group if r is not None], dtype=torch.float64) for group in rewards]
        flat = torch.cat(
            [
                self._advantage(r, derive_seed(seed, index), groups[index] if groups else None)
                if len(r)
                else r
                for index, r in enumerate(scored)
            ]
        )
        if self.algorithm.advantage == "batch-standardised":
            flat = self._over_std(flat)
        values = iter(flat.tolist())
        return [[0.0 if reward is None else next(values) for reward in group] for group in rewards]

    def _advantage(self, rewards: Tensor, seed: int, group: Group | None) -> Tensor:
        match self.algorithm.advantage:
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
                return self._own["advantage"](rewards, **_details(group) if group else {}).double()

    def _over_std(self, values: Tensor) -> Tensor:
        return advantages.over_std(values, self.algorithm.std == "sample", self.algorithm.std_eps)

    def train_samples(
        self, groups: Sequence[Group], max_tokens: int, temperature: float, seed: int
    ) -> list[TrainSample]:
        """List what the learner must compute for a step. N also counts the completions that it can skip."""
        if self.algorithm.is_supervised:
            return supervised_samples(groups)
        counted: list[tuple[Group, Completion, float]] = [
            (group, completion, advantage)
            for group, values in zip(
                groups, self.advantages([g.rewards for g in groups], seed, groups), strict=True
            )
            for completion, advantage in zip(group.completions, values, strict=True)
            if not (self.algorithm.skip_truncated and completion.sample.truncated)
        ]
        lengths = [completion.length for _, completion, _ in counted]
        return [
            TrainSample(
                row.prompt_ids,
                row.sample.token_ids,
                row.sample.logprobs,
                advantage,
                scale=1 / max(divisor, 1),
                temperature=temperature,
                loss_mask=row.sample.loss_mask,
                images=group.prompt.problem.images,
                candidates=row.sample.candidates,
                top_logprobs=row.sample.top_logprobs,
            )
            for (group, completion, advantage), divisor in zip(
                counted, normalisers(self.algorithm.normaliser, lengths, max_tokens), strict=True
            )
            if advantage != 0 or self.algorithm.regularised
            for row in completion.rows(group.prompt)
        ]


def _details(group: Group) -> dict[str, Any]:
    """Give what a user's advantage may ask for beside the rewards. A part that does not apply is NaN."""
    scored = [completion for completion in group.completions if completion.score.reward is not None]
    names = dict.fromkeys(name for completion in scored for name in completion.score.parts)
    parts = {name: [c.score.parts.get(name) for c in scored] for name in names}
    return {
        "lengths": torch.tensor([completion.length for completion in scored], dtype=torch.float64),
        "parts": {
            name: torch.tensor([torch.nan if x is None else x for x in values], dtype=torch.float64)
            for name, values in parts.items()
        },
    }


def supervised_samples(groups: Sequence[Group]) -> list[TrainSample]:
    """Make the loss the mean −logp of the given tokens: answers of 1 and 3 tokens weigh each by 1/4."""
    rows = [
        (row, group.prompt.problem.images)
        for group in groups
        for completion in group.completions
        for row in completion.rows(group.prompt)
    ]
    weight = 1 / sum(row.sample.length for row, _ in rows)
    return [
        TrainSample(
            row.prompt_ids,
            row.sample.token_ids,
            likelihood=weight,
            loss_mask=row.sample.loss_mask,
            images=images,
        )
        for row, images in rows
    ]


def normalisers(kind: str, lengths: Sequence[int], max_tokens: int) -> list[int]:
    """Give N for each completion. Lengths [1, 3] and `max_tokens` 5 give [4, 4], [2, 6] or [10, 10]."""
    if kind == "completions":
        return [len(lengths) * length for length in lengths]
    return [sum(lengths) if kind == "tokens" else len(lengths) * max_tokens] * len(lengths)


def _bind(function: Callable[..., Any], options: dict[str, Any]) -> functools.partial[Any]:
    """Give a function the options that it names, or all of them if it takes **keywords."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    named = list(parameters)[1:]
    wanted = {k: v for k, v in options.items() if (takes_all or k in named) and k != "advantage"}
    return functools.partial(function, **wanted)


def _load_own(algorithm: Algorithm) -> dict[str, Callable[..., Any]]:
    """Load a researcher's own advantage, mask and weight."""
    functions = {}
    for role in ("advantage", "mask", "weight"):
        spec, key = getattr(algorithm, role), f"algorithm.{role}"
        if callable(spec) or split_plugin(spec):
            functions[role] = spec if callable(spec) else load_plugin(spec, key)
        elif ":" in spec:
            raise InputError(f"{key} was a Python function, which a run cannot store. Pass it again.")
    return functions


def _bind_own(
    functions: dict[str, Callable[..., Any]], options: dict[str, Any]
) -> dict[str, Callable[..., Tensor]]:
    """Give each function its options, and try it once so that a slip shows at start-up."""
    own, unused = {}, set(options)
    for role, function in functions.items():
        bound = _bind(function, options)
        unused -= set(bound.keywords)
        own[role] = _checked(bound, f"algorithm.{role}")
    if unused:
        raise InputError(f"algorithm.options.{min(unused)} is taken by none of your functions. Remove it.")
    trial = torch.tensor([1.0, 0.5, 2.0])
    for role, function in own.items():
        if role != "advantage":
            function(trial, trial - 1)
        elif "parts" not in inspect.signature(functions[role]).parameters:  # whose names are not known here
            function(trial.double(), lengths=2 * trial.double())
    return own


def _checked(function: functools.partial[Any], key: str) -> Callable[..., Tensor]:
    named = inspect.signature(function.func).parameters.keys() - function.keywords.keys()

    def call(*tensors: Tensor, **details: Any) -> Tensor:
        try:
            asked = {name: value for name, value in details.items() if name in named}
            result = torch.as_tensor(function(*tensors, **asked), device=tensors[0].device)
        except Exception as error:
            raise InputError(f"{key} failed with {type(error).__name__}: {error}") from error
        if result.shape != tensors[0].shape:
            raise InputError(
                f"{key} must return {len(tensors[0])} values, but gave shape {list(result.shape)}."
            )
        return result

    return call
