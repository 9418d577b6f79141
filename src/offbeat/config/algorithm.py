"""This module declares the keys under `algorithm`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from offbeat.config.fields import Section, setting, shown, suggest
from offbeat.config.kinds import (
    NameOrFunction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    Share,
    name_or_function,
)
from offbeat.config.presets import PRESETS
from offbeat.errors import InputError

_ADVANTAGES = (
    "mean",
    "standardised",
    "leave-one-out",
    "batch-standardised",
    "red-weight",
    "red-drop",
    "gigpo",
    "none",
)


@dataclass(frozen=True)
class Algorithm(Section):
    KEY = "algorithm."
    name: str = setting("rec-oneside-nois", "This preset fills in the fields below.")
    advantage: NameOrFunction = name_or_function("The advantage is {} or your own.", *_ADVANTAGES)
    weight: NameOrFunction = name_or_function("The weight is {} or your own.", "one", "ratio", "capped-ratio")
    mask: NameOrFunction = name_or_function(
        "The mask is {} or your own.", "none", "one-side", "two-side", "ring"
    )
    ratio: Literal["token", "sequence"] = setting(
        "token", "`sequence` uses a completion's geometric mean ratio."
    )
    normaliser: Literal["tokens", "completions", "max-tokens"] = setting(
        "tokens", "The loss is divided by this count."
    )
    eps_low: NonNegativeFloat = setting(0.2, "The mask's lower bound is 1 − `eps_low`.")
    eps_high: NonNegativeFloat = setting(
        0.2, "The mask's upper bound, and the weight's cap, is 1 + `eps_high`."
    )
    outer_low: NonNegativeFloat = setting(0.6, "The ring lets A > 0 back in below 1 − `outer_low`.")
    outer_high: NonNegativeFloat = setting(2.0, "The ring lets A < 0 back in above 1 + `outer_high`.")
    tau: PositiveFloat = setting(1.0, "This is RED-Weight's temperature.")
    discount: Share = setting(
        0.95, "Under `gigpo`, a turn's return is its reward plus this times the next turn's return."
    )
    std: Literal["population", "sample"] = setting("population", "Advantages use this standard deviation.")
    std_eps: NonNegativeFloat = setting(1e-6, "This is added to the standard deviation.")
    drift_coef: NonNegativeFloat = setting(0.0, "This weights (logp − old)², OPMD's regulariser.")
    likelihood_coef: float = setting(0.0, "This weights −logp, AsymRE's regulariser.")
    kl_coef: NonNegativeFloat = setting(0.0, "This weights the k3 estimate of KL from the reference model.")
    entropy_coef: float = setting(0.0, "This weights the entropy bonus (maximum-entropy RL).")
    score_centering: Annotated[int, Meta(ge=0, le=4096)] = setting(
        0, "The sampler's expected score, over this many likeliest tokens, is taken out. 0 turns it off."
    )
    refill_tries: NonNegativeInt = setting(0, "Equal-reward groups get fresh prompts up to this often.")
    skip_truncated: bool = setting(False, "The loss and N leave out completions that hit `max_tokens`.")
    options: dict[str, Any] = setting(dict, "Your own advantage, mask or weight gets these keywords.")
    _preset: InitVar[str | None] = None  # tells a copy by `dataclasses.replace` which preset the original had

    def __post_init__(self, _preset: str | None) -> None:
        super().__post_init__()
        if _preset not in (None, self.name):
            old, new = self.parse(_preset), self.parse(self.name)
            for field in dataclasses.fields(self):
                if getattr(self, field.name) == getattr(old, field.name):
                    object.__setattr__(self, field.name, getattr(new, field.name))
        object.__setattr__(self, "_preset", self.name)

    @classmethod
    def parse(cls, value: Any) -> Self:
        given = {"name": value} if isinstance(value, str) else value
        if isinstance(given, Mapping):
            name = given.get("name", cls.name)
            if not isinstance(name, str) or name not in PRESETS:
                raise InputError(f"algorithm.name cannot be {shown(name)}. {suggest(name, PRESETS)}")
            given = PRESETS[name] | dict(given)
        return super().parse(given)

    @property
    def is_supervised(self) -> bool:
        return self.name == "sft"

    @property
    def learns_from_rewards(self) -> bool:
        """Where this is false, rewards are only measured, and a row needs no gold answer."""
        return not self.is_supervised and self.advantage != "none"
