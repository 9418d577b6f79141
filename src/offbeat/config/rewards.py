"""This module declares the keys under `reward`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from offbeat.config.api import Hosted
from offbeat.config.fields import Section, convert, setting
from offbeat.config.kinds import NameOrFunction, PositiveFloat, PositiveInt, name_or_function
from offbeat.errors import InputError

SANDBOXED_REWARDS = ("code", "sql")
BUILT_IN_REWARDS = ("math", "exact", "tool_call", *SANDBOXED_REWARDS)
SANDBOX_GIB = 2.0


@dataclass(frozen=True)
class Judge(Hosted):
    KEY = "reward.judge."
    prompt: str = setting(
        "", "It says what to judge, and may use `{prompt}`, `{completion}`, `{answer}` and columns."
    )
    max_tokens: PositiveInt | None = setting(
        None, "This caps the judge's reply, with its thinking. Null leaves that to the server."
    )


@dataclass(frozen=True)
class Reward(Section):
    KEY = "reward."
    fn: NameOrFunction = name_or_function(
        "It is {}, `my_file.py:function`, or a function.", *BUILT_IN_REWARDS, "overlong", "model", "judge"
    )
    weight: float = setting(1.0, "The reward is multiplied by this in the sum.")
    timeout: PositiveFloat = setting(
        None,
        "One call may take this many seconds. Null means 300, or 5 of the CPU's time for `code` and `sql`.",
        parse=lambda value, key: convert(value, PositiveFloat | None, key),
    )
    concurrency: PositiveInt | None = setting(
        None,
        "This many calls for single completions run at a time. Null means 16 if async or a judge, one for each "
        "core up to 16 for `code` and `sql`, and else 1.",
    )
    model: str | None = setting(None, "This reward model, which has one label, takes the place of `fn`.")
    judge: Judge | None = setting(None, "This judge takes the place of `fn`.")
    buffer: PositiveInt | None = setting(
        None,
        "`overlong` falls from 0 to −1 over this many last tokens. Null means a fifth of `rollout.max_tokens`.",
    )
    database: str | None = setting(None, "`sql` queries this SQLite file, or each row's own in this folder.")
    memory: PositiveFloat = setting(SANDBOX_GIB, "A process of `code` or `sql` may take this many GiB.")
    add_to_prompt: bool = setting(True, "`sql` shows the model the tables, and `code` shows it a test.")

    def __post_init__(self) -> None:
        super().__post_init__()
        given = {key for key in ("model", "judge") if getattr(self, key)}
        if len(given | {self.fn if isinstance(self.fn, str) else ""} - {"math"}) > 1:
            raise InputError("A reward has one of fn, model and judge. To add several, write a list.")
        if self.fn in ("model", "judge") and not given:
            raise InputError(f"reward: {self.fn} needs its settings. Write {{{self.fn}: ...}}.")
        if given:
            object.__setattr__(self, "fn", given.pop())
        if self.timeout is None:
            object.__setattr__(self, "timeout", 5.0 if self.fn in SANDBOXED_REWARDS else 300.0)


def parse_rewards(value: Any, key: str) -> tuple[Reward, ...] | None:
    if value is None or (isinstance(value, tuple) and all(isinstance(item, Reward) for item in value)):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(Reward.parse(item if isinstance(item, Mapping | Reward) else {"fn": item}) for item in items)
