"""In these episodes the model calls tools: plain functions, and the methods of a user's environment class."""

import contextlib
import dataclasses
import functools
import inspect
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from offbeat.chat.calls import Call
from offbeat.chat.messages import result_of
from offbeat.chat.renderer import Renderer
from offbeat.config import Config, Reward
from offbeat.config.fields import shown, suggest
from offbeat.envs.context import Context
from offbeat.envs.env import Env, Step, as_reward, load_callable, row_of
from offbeat.envs.episodes import Episode
from offbeat.envs.rollout import Envs
from offbeat.envs.toolbox import Code, Tool, bind, content_of, describe, load_tools
from offbeat.errors import InputError, describe_error
from offbeat.records import Problem
from offbeat.samples import Picture, Sample
from offbeat.usercode import Caller, CallFailed, name_of, users_code

log = logging.getLogger("offbeat")

_NOT_TOOLS = ("reset", "get_reward", "close")
_ERRORS_IN_A_ROW = 8  # of one tool, before a warning


@dataclasses.dataclass(frozen=True)
class EnvironmentClass:
    make: Code
    name: str
    tools: list[Tool]  # its methods
    has_reward: bool


class ToolEnvs(Envs):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tools = load_tools(config.tools)
        given: Any = config.environment
        named = given if isinstance(given, dict) else {None: given} if given else {}
        self.classes = {name: _load_class(spec) for name, spec in named.items()}
        for kind in self.classes.values() or [None]:
            names = [tool.name for tool in self._tools(kind)]
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"tools: two tools are called {twice[0]}. Rename one.")
        self._errors_in_a_row: Counter[str] = Counter()
        self._reported: set[str] = set()

    def make(self, context: Context, caller: Caller) -> Env:
        return ToolEnv(context, caller, self)

    def rewards(self) -> tuple[Reward, ...]:
        """With no reward in the config or in the classes, the default one applies."""
        lacking = [kind.name for kind in self.classes.values() if not kind.has_reward]
        if self.config.reward or not lacking:
            return self.config.reward
        if len(lacking) < len(self.classes):
            raise InputError(
                f"environment: {lacking[0]} has no get_reward, and there is no reward. Add one of them."
            )
        return (Reward(),)

    def prepare(self, problems: list[Problem]) -> list[Problem]:
        offered = ([tool.schema for tool in self._tools(self.class_of(one))] for one in problems)
        return [
            dataclasses.replace(one, tools=own or None) for one, own in zip(problems, offered, strict=True)
        ]

    @contextlib.contextmanager
    def running(self, renderer: Renderer, keep_for_rewards: bool) -> Iterator[None]:
        if any(map(self._tools, [None, *self.classes.values()])):
            renderer.check_calls()
        with super().running(renderer, keep_for_rewards):
            yield

    def _tools(self, kind: EnvironmentClass | None) -> list[Tool]:
        return self.tools + (kind.tools if kind else [])

    def class_of(self, problem: Problem) -> EnvironmentClass | None:
        if not self.classes or None in self.classes:
            return self.classes.get(None)
        name = problem.columns.get("environment")
        if name is None or str(name) not in self.classes:
            raise InputError(
                f"{problem.origin}: its `environment` column holds {shown(name)}, which the config's "
                f"environment does not name. {suggest(name, map(str, self.classes))}"
            )
        return self.classes[str(name)]

    def note(self, tool: str, failure: CallFailed | None) -> None:
        """Warns once of each tool that keeps failing. Only the model reads a tool's error, so it would go unseen."""
        self._errors_in_a_row[tool] = count = self._errors_in_a_row[tool] + 1 if failure else 0
        if count == _ERRORS_IN_A_ROW and tool not in self._reported:
            self._reported.add(tool)
            log.warning("The tool %s has failed %d calls in a row. In the last, %s", tool, count, failure)


class ToolEnv(Env):
    def __init__(self, context: Context, caller: Caller, envs: ToolEnvs) -> None:
        super().__init__(context, caller)
        self.envs, self.kind = envs, envs.class_of(self.trajectory.problem)
        self.name = self.kind.name if self.kind else "tools"
        self.tools = {tool.name: tool for tool in envs.tools}

    def reset(self) -> Episode[str | None]:
        if self.kind is None:
            return None
        row = row_of(self.trajectory.problem)
        if None not in self.envs.classes:
            del row["environment"]
        self.trajectory.environment = made = yield from self.call(self.name, self.kind.make)
        self.tools |= {tool.name: tool.method_of(made) for tool in self.kind.tools}
        text = yield from self.call("reset", functools.partial(made.reset, **_taken_by(made.reset, row)))
        if not isinstance(text, str | None):
            raise CallFailed(f"reset returned {shown(text)}, not text or None")
        return text

    def step(self, sample: Sample) -> Episode[Step]:
        trajectory, before = self.trajectory, self.context.segment.ids[: -len(sample.token_ids)]
        message, calls = self.context.renderer.read(before, sample, trajectory.problem.tools or ())
        trajectory.messages.append(message)
        cut = sample.truncated and not all(call.closed for call in calls)
        if cut and self.context.left < 1:
            return Step()
        results, done = [], False
        for call in calls:
            try:
                if cut or done:
                    raise CallFailed(
                        "the turn was cut off, so no call was run" if cut else "the episode is over"
                    )
                content, images = yield from self._run(call)
            except CallFailed as failure:
                content, images = f"Error: {failure.brief}", ()
                trajectory.tool_errors += 1
            trajectory.tool_calls += 1
            results.append(result_of(call, content) | ({"images": images} if images else {}))
            done = yield from self._is_done()
        return Step(results, done=done)

    def play(self, prompt_ids: list[int]) -> Episode[None]:
        yield from super().play(prompt_ids)
        if hasattr(self.trajectory.environment, "get_reward"):
            if (
                value := (yield from self.call("get_reward", self.trajectory.environment.get_reward))
            ) is None:
                self.note_limit()
            else:
                self.trajectory.env_reward = as_reward(value, "get_reward")

    def _run(self, call: Call) -> Episode[tuple[str, tuple[Picture, ...]]]:
        function, name = bind(call, self.tools), str(call.name)
        try:
            text, pictures = yield from self._content_of(name, (yield from self.call(name, function)))
            if pictures:
                self._check_can_see(name)
        except CallFailed as failure:
            self.envs.note(name, failure)
            raise
        self.envs.note(name, None)
        return text, pictures

    def _check_can_see(self, name: str) -> None:
        brief, segment = f"{name} returned a picture, which cannot be shown", self.context.segment
        if (processor := getattr(self.context.renderer.tokenizer, "processor", None)) is None:
            advice = "It needs a vision model and offbeat's own sampler, and some models need data.processor_kwargs={}"
            raise CallFailed(f"{brief} to this model", f"{brief} to this model. {advice}")
        # Pictures fill the first placeholders, so one that the model has drawn would take the new picture's place.
        if segment.ids.count(processor.image_token_id) > sum(map(processor.count, segment.images)):
            raise CallFailed(f"{brief} after the token {processor.token} has been written")

    def _content_of(self, name: str, result: Any) -> Episode[tuple[str, tuple[Picture, ...]]]:
        if isinstance(result, str | int | float | list | tuple | dict | None):
            with contextlib.suppress(Exception):  # these need not wait for a turn among the user's calls
                return content_of(result)
        return (yield from self.call(name, lambda: content_of(result)))

    def _is_done(self) -> Episode[bool]:
        def read() -> bool:
            return not callable(done := getattr(environment, "done", False)) and bool(
                done
            )  # a method of that name is a tool

        environment = self.trajectory.environment
        found = inspect.getattr_static(
            environment, "done", None if hasattr(environment, "__getattr__") else False
        )  # runs no code
        return found if isinstance(found, bool) else (yield from self.call("done", read))


def _taken_by(function: Code, row: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: cell for name, cell in row.items() if takes_all or name in parameters}


def _load_class(spec: Any) -> EnvironmentClass:
    make = load_callable(
        spec, "environment", 0, "Give its arguments defaults, or name a function that makes one."
    )
    kind = make if inspect.isclass(make) else _class_made_by(make)
    methods = dict(inspect.getmembers(kind, inspect.isfunction))
    if "reset" not in methods:
        raise InputError(f"environment: {kind.__name__} has no method reset(self, **row). Add one.")
    names = [name for name in methods if not name.startswith("_") and name not in _NOT_TOOLS]
    tools = [describe(methods[name], "environment", name) for name in names]
    return EnvironmentClass(make, kind.__name__, tools, "get_reward" in methods)


def _class_made_by(make: Code) -> type:
    with users_code():
        try:
            made = make()
        except Exception as error:
            raise InputError(f"environment: {name_of(make)} raised {describe_error(error)}") from error
        with contextlib.suppress(Exception):  # it has no `close`, or one that expects a `reset`
            made.close()
    return type(made)
