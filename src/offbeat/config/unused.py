"""This module finds the keys that are set, but that a run of this kind never reads."""

from collections.abc import Iterator
from typing import Any

from offbeat.config.loading import flatten, load_config, to_plain
from offbeat.config.schema import Config
from offbeat.errors import InputError

_SYNC = ("schedule.sync_interval", "schedule.sync_offset")
_DRAWS = ("rollout.group_size", "rollout.top_k", "rollout.top_p", "rollout.min_p")
_TURNS = ("turn_tokens", "max_turns", "tool_timeout", "tool_tokens", "concurrency", "agent_host")


def check_unused(config: Config) -> list[str]:
    """Refuses a loss that would not be the one asked for, and returns warnings about the other unused keys.

    Those may be meant for another run of the same config, such as the one after a warm start.
    """
    changed = _changed_keys(config)
    if config.algorithm.is_supervised and (keys := [key for key in changed if key.startswith("algorithm.")]):
        raise InputError(
            f"sft lowers the mean −logp of the given answers and nothing else, so {keys[0]} would do nothing. "
            "Remove it."
        )
    warnings = []
    for reason, unread in _unread(config):
        if keys := [key for key in changed if key in unread]:
            warnings.append(f"{', '.join(keys)} {'have' if keys[1:] else 'has'} no effect, since {reason}.")
            changed = [key for key in changed if key not in keys]
    return warnings


def _changed_keys(config: Config) -> list[str]:
    """Lists the keys that differ from their default, or from the value that the preset gives them."""
    usual = flatten(to_plain(load_config({"algorithm": config.algorithm.name})))
    usual["algorithm.refill_tries"] = 0  # `dapo` without it is another method
    given: dict[str, Any] = to_plain(config)
    if config.data.rollouts:  # which puts its own schedule in place of the user's
        given["schedule"] = to_plain(vars(config)["_derived"]["schedule"][0])
    return [key for key, value in flatten(given).items() if key not in usual or value != usual[key]]


def _unread(config: Config) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields each reason that holds for this config, with the keys that it leaves unread."""
    method = config.algorithm
    mask, weight = method.mask, method.weight
    bounded = mask in ("one-side", "two-side", "ring")

    def of(section: str, *names: str) -> tuple[str, ...]:
        return tuple(f"{section}.{name}" for name in names)

    if method.is_supervised:
        yield "sft samples no batches", (*_SYNC, "schedule.offline", "schedule.reuse", *_DRAWS)
    else:
        yield "algorithm is not sft", ("data.min_reward",)
    if config.data.rollouts:
        yield (
            "the batches come from data.rollouts",
            (*_SYNC, *_DRAWS, "schedule.reuse", "algorithm.refill_tries"),
        )
    if config.schedule.offline:
        yield "under schedule.offline the starting model samples every batch", _SYNC
    if not config.has_turns:
        yield "there are no tools, environment, gym or agent", of("rollout", *_TURNS)
    if config.eval.samples == 1:
        yield (
            "evaluations are greedy while eval.samples is 1",
            of("eval", "temperature", "top_k", "top_p", "min_p"),
        )
    if not bounded:
        bounds = ("eps_low",) if weight == "capped-ratio" else ("eps_low", "eps_high")
        yield "algorithm.mask is not one-side, two-side or ring", of("algorithm", *bounds)
    if mask != "ring":
        yield "algorithm.mask is not ring", of("algorithm", "outer_low", "outer_high")
    if (mask, weight) == ("none", "one"):
        yield "the method has no mask or weight", of("algorithm", "ratio")
    if method.advantage != "gigpo":
        yield "algorithm.advantage is not gigpo", of("algorithm", "discount")
    if method.advantage != "red-weight":
        yield "algorithm.advantage is not red-weight", of("algorithm", "tau")
    if method.advantage not in ("standardised", "batch-standardised"):
        yield "algorithm.advantage is not standardised", of("algorithm", "std", "std_eps")
