"""Each preset lists the fields in which a method differs from `reinforce`, whose fields are the defaults."""

from typing import Any

_GRPO = {"advantage": "standardised", "weight": "ratio", "mask": "one-side"}

PRESETS: dict[str, dict[str, Any]] = {
    "reinforce": {},
    "grpo": _GRPO,
    "rec-oneside-is": {"weight": "ratio", "mask": "one-side"},
    "rec-oneside-nois": {"mask": "one-side"},
    "rec-twoside-is": {"weight": "ratio", "mask": "two-side"},
    "rec-twoside-nois": {"mask": "two-side"},
    "rec-ring-is": {"weight": "ratio", "mask": "ring"},
    "rec-ring-nois": {"mask": "ring"},
    "red-weight": {"advantage": "red-weight"},
    "red-drop": {"advantage": "red-drop"},
    "opmd": {"drift_coef": 0.1},
    "asymre": {"likelihood_coef": 0.1},
    "rloo": {"advantage": "leave-one-out"},
    "reinforce++": _GRPO | {"advantage": "batch-standardised"},
    "dr-grpo": _GRPO | {"advantage": "mean", "normaliser": "max-tokens"},
    "dapo": _GRPO | {"eps_high": 0.28, "refill_tries": 4},
    "gspo": _GRPO | {"ratio": "sequence", "eps_low": 3e-4, "eps_high": 4e-4, "normaliser": "completions"},
    "cispo": {"advantage": "standardised", "weight": "capped-ratio", "eps_high": 4.0},
    "trl-async": _GRPO
    | {"mask": "two-side", "eps_low": 0.5, "eps_high": 4.0, "std_eps": 1e-8, "score_centering": 8},
    "gigpo": _GRPO | {"advantage": "gigpo"},
    "distill": _GRPO | {"advantage": "none"},  # so that only the `teacher` gives one
    "sft": {},  # samples nothing: see methods/sft.py
    "mel": _GRPO | {"normaliser": "completions"},  # and `Config` turns the `mel` section on
}
