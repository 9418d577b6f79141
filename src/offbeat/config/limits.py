"""This module states the most that a config may ask for, so that a slip of a few zeros is refused at once.

A key has a limit if work or memory grows with it. One such as `checkpoint.every` may be huge, to mean "never".
"""

from offbeat.errors import InputError

LIMITS = {
    "steps": 10**7,
    "epochs": 10**6,
    "reward.weight": 10**9,
    "reward.concurrency": 10**5,
    "algorithm.refill_tries": 10**4,
    "rollout.prompts": 10**5,
    "rollout.group_size": 10**5,
    "rollout.max_tokens": 10**7,
    "rollout.turn_tokens": 10**7,
    "rollout.tool_tokens": 10**7,
    "rollout.max_turns": 10**5,
    "rollout.concurrency": 10**5,
    "rollout.tool_threads": 10**5,
    "rollout.cache_gib": 10**5,
    "lora.rank": 10**4,
    "mel.pairs": 10**4,
    "mel.max_tokens": 10**7,
    "eval.samples": 10**5,
    "eval.max_tokens": 10**7,
    **dict.fromkeys((f"cluster.{key}" for key in ("samplers", "learners", "cpus", "tensor_parallel")), 10**4),
}
MAX_COMPLETIONS = 10**6  # in one step
MAX_MADE_PROBLEMS = 10**7  # that are drawn from a generator, or made up for a game's evaluation
MAX_RUNS = 10**4  # in a sweep
MAX_YAML_BYTES = 10**7
MAX_ALIASED = 10**6  # characters that a YAML file's aliases may add to it


def refuse_over(limit: int, value: float, what: str) -> None:
    if abs(value) > limit:
        size = f"{value:,}" if abs(value) < 10**30 else "too large"
        raise InputError(f"{what} is {size}, and the limit is {limit:,}. Lower it.")
