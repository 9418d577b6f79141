"""Loads and checks the user's tools, environments, game or agent, before any model is loaded."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

from offbeat.config import Config, Reward
from offbeat.config.fields import shown, suggest
from offbeat.envs.toolbox import Code, Tool, describe, load_tools
from offbeat.errors import InputError, describe_error
from offbeat.records import Problem
from offbeat.usercode import load_plugin, name_of

_NOT_TOOLS = ("reset", "get_reward", "close")


@dataclasses.dataclass(frozen=True)
class EnvironmentKind:
    make: Code
    name: str
    tools: list[Tool]  # its methods
    has_reward: bool

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [tool.schema for tool in self.tools]


class Task:
    def __init__(self, config: Config) -> None:
        tools = load_tools(config.tools)
        self.schemas = [tool.schema for tool in tools]
        self.tools = {tool.name: tool for tool in tools}
        given: Any = config.environment
        named = given if isinstance(given, dict) else {None: given} if given else {}
        self.environments = {
            name: _describe(load_plugin(make, "environment")) for name, make in named.items()
        }
        self.gym = load_plugin(config.gym, "gym") if config.gym else None
        self.agent = load_plugin(config.agent, "agent") if config.agent else None
        if self.gym:
            _check_call(
                self.gym, 0, "gym", "Write a function or class that makes one game from no arguments."
            )
        if self.agent:
            _check_call(self.agent, 3, "agent", "Write it as run(row, base_url, api_key).")
        for own in [kind.schemas for kind in self.environments.values()] or [[]]:
            names = [schema["name"] for schema in self.schemas + own]
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"tools: two tools are called {twice[0]}. Rename one.")

    def rewards(self, configured: tuple[Reward, ...]) -> tuple[Reward, ...]:
        """Give the rewards to add to the episodes' own. With none of either kind, that is the default."""
        lacking = [kind.name for kind in self.environments.values() if not kind.has_reward]
        if configured or not lacking:
            return configured
        if len(lacking) < len(self.environments):
            raise InputError(
                f"environment: {lacking[0]} has no get_reward, and there is no reward. Add one of them."
            )
        return (Reward(),)

    def environment_of(self, problem: Problem) -> EnvironmentKind | None:
        if not self.environments or None in self.environments:
            return self.environments.get(None)
        name = problem.columns.get("environment")
        if name is None or str(name) not in self.environments:
            raise InputError(
                f"{problem.origin}: its `environment` column holds {shown(name)}, which the config's "
                f"environment does not name. {suggest(name, map(str, self.environments))}"
            )
        return self.environments[str(name)]

    def with_tools(self, problems: Iterable[Problem]) -> list[Problem]:
        """Give each problem the schemas of the tools that its episodes can call."""
        if not (self.tools or self.environments):
            return list(problems)
        return [
            dataclasses.replace(problem, tools=self.schemas + (kind.schemas if kind else []) or None)
            for problem in problems
            for kind in [self.environment_of(problem)]
        ]


def _check_call(code: Code, count: int, key: str, advice: str) -> None:
    try:
        inspect.signature(code).bind(*range(count))
    except TypeError as error:
        raise InputError(f"{key}: {name_of(code)} cannot be called: {error}. {advice}") from None


def _describe(make: Code) -> EnvironmentKind:
    _check_call(make, 0, "environment", "Give its arguments defaults, or name a function that makes one.")
    kind = make if inspect.isclass(make) else _class_made_by(make)
    methods = dict(inspect.getmembers(kind, inspect.isfunction))
    if "reset" not in methods:
        raise InputError(f"environment: {kind.__name__} has no method reset(self, **row). Add one.")
    names = [name for name in methods if not name.startswith("_") and name not in _NOT_TOOLS]
    tools = [describe(methods[name], "environment", name) for name in names]
    return EnvironmentKind(make, kind.__name__, tools, "get_reward" in methods)


def _class_made_by(make: Code) -> type:
    try:
        made = make()
    except Exception as error:
        raise InputError(f"environment: {name_of(make)} raised {describe_error(error)}") from error
    with contextlib.suppress(Exception):  # it has no `close`, or one that expects a `reset`
        made.close()
    return type(made)
