"""A world is the user's side of one episode. It opens the episode, drives its turns, and may give a reward."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any

from offbeat.chat.calls import Call
from offbeat.config.fields import finite_number, shown
from offbeat.envs.toolbox import bind, content_of
from offbeat.pictures import row_for_users
from offbeat.records import Message, Problem
from offbeat.rollouts.agents.task import Task
from offbeat.rollouts.agents.trajectory import NoRoom, Trajectory
from offbeat.rollouts.runner import Episode, call
from offbeat.samples import Picture, Sample
from offbeat.usercode import Caller, CallFailed

log = logging.getLogger("offbeat")

_LIMITS = ("max_turns", "max_tokens", "turn_tokens")
_ERRORS_IN_A_ROW = 8  # of one tool, before a warning

Change = Callable[[Problem], Problem]  # of the prompt that the model is shown


class World(ABC):
    name = "tools"  # under which its reward is logged
    reward: float | None = None
    final_text: str | None = None  # what rewards read, if not the last turn
    reward_is_final = False
    limit: str | None = None  # the one that ended the episode before the user's code gave its verdict
    environment: Any = None  # the user's object

    def __init__(self, task: Task, caller: Caller, seed: int) -> None:
        self.task, self.caller, self.seed = task, caller, seed

    @abstractmethod
    def run(self, trajectory: Trajectory, change: Change | None) -> Episode[None]:
        """Play the episode, and set its stop reason. CallFailed says that the user's code broke."""

    def note_limit(self, trajectory: Trajectory) -> None:
        """Record the limit, if any, at which an episode that has no verdict of its own ended."""
        self.limit = trajectory.stop_reason if trajectory.stop_reason in _LIMITS else None

    def close_environment(self) -> Any:
        environment, self.environment = self.environment, None
        return environment.close() if hasattr(environment, "close") else None


class TurnTaking(World):
    """In these worlds the model and the user's code take turns in one row."""

    @abstractmethod
    def reset(self, problem: Problem) -> Episode[str | None]:
        """Start afresh, and return any text to append to the prompt."""

    @abstractmethod
    def respond(self, trajectory: Trajectory, sample: Sample) -> Episode[tuple[list[Message], bool]]:
        """Record the model's turn, and return the messages that answer it and whether the episode is done."""

    def open(self, trajectory: Trajectory, change: Change | None) -> Episode[None]:
        if text := (yield from self.reset(trajectory.problem)):
            trajectory.problem = _appended(trajectory.problem, _as_text(text))
        problem = trajectory.problem
        if not problem.prompt:
            raise CallFailed(
                "reset returned no text and the row has no prompt, so the model has nothing to read"
            )
        unchanged = (
            trajectory.request.prompt_ids
            and not text
            and not change
            and trajectory.chat.template.has_template
        )
        trajectory.start_row(
            trajectory.request.prompt_ids
            if unchanged
            else trajectory.chat.opening(change(problem) if change else problem)
        )

    def run(self, trajectory: Trajectory, change: Change | None) -> Episode[None]:
        yield from self.open(trajectory, change)
        while True:
            try:
                sample = yield from trajectory.take_turn()
            except NoRoom:
                raise CallFailed(
                    "with the text from reset, the prompt fills the model's whole context"
                ) from None
            assert sample is not None
            spent = sample.truncated and trajectory.left < 1
            answers, done = yield from self.respond(trajectory, sample)
            goes_on = bool(answers) and not done and trajectory.turns < trajectory.limits.max_turns
            fits = bool(answers) and trajectory.show(
                list(map(trajectory.within_tool_tokens, answers)), goes_on
            )
            if not (goes_on and fits):
                reasons = {
                    "max_tokens": spent or goes_on,
                    "done": done,
                    "max_turns": answers,
                    "turn_tokens": sample.truncated,
                }
                trajectory.stop_reason = next(
                    (reason for reason, holds in reasons.items() if holds), "answered"
                )
                return


class ToolWatch:
    """Warns once of each tool that keeps failing. Only the model reads a tool's error, so it would go unseen."""

    def __init__(self) -> None:
        self._in_a_row: Counter[str] = Counter()
        self._warned: set[str] = set()

    def note(self, tool: str, failure: CallFailed | None) -> None:
        self._in_a_row[tool] = self._in_a_row[tool] + 1 if failure else 0
        if self._in_a_row[tool] == _ERRORS_IN_A_ROW and tool not in self._warned:
            self._warned.add(tool)
            log.warning(
                "The tool %s has failed %d calls in a row. In the last, %s", tool, _ERRORS_IN_A_ROW, failure
            )


class Tools(TurnTaking):
    """Runs the calls in each turn, of plain tools and of an environment's methods."""

    def __init__(self, task: Task, caller: Caller, seed: int, watch: ToolWatch) -> None:
        super().__init__(task, caller, seed)
        self.watch = watch

    def run(self, trajectory: Trajectory, change: Change | None) -> Episode[None]:
        yield from super().run(trajectory, change)
        if hasattr(self.environment, "get_reward"):
            value = yield from call(self.caller, "get_reward", self.environment.get_reward)
            self.reward = None if value is None else as_reward(value, "get_reward")
            if value is None:
                self.note_limit(trajectory)

    def reset(self, problem: Problem) -> Episode[str | None]:
        self.functions = dict(self.task.tools)
        if (kind := self.task.environment_of(problem)) is None:
            return None
        self.name, row = kind.name, row_of(problem)
        if None not in self.task.environments:
            del row["environment"]
        self.environment = environment = yield from call(self.caller, kind.name, kind.make)
        self.functions |= {tool.name: tool.method_of(environment) for tool in kind.tools}
        text = yield from call(
            self.caller, "reset", functools.partial(environment.reset, **_taken_by(environment.reset, row))
        )
        if not isinstance(text, str | None):
            raise CallFailed(f"reset returned {shown(text)}, not text or None")
        return text

    def respond(self, trajectory: Trajectory, sample: Sample) -> Episode[tuple[list[Message], bool]]:
        context = trajectory.row.ids[: -len(sample.token_ids)]
        message, calls = trajectory.chat.read(context, sample, trajectory.problem.tools or ())
        trajectory.messages.append(message)
        cut = sample.truncated and not all(call.closed for call in calls)
        if cut and trajectory.left < 1:
            return [], False
        results, done = [], False
        for asked in calls:
            try:
                if cut or done:
                    raise CallFailed(
                        "the turn was cut off, so no call was run" if cut else "the episode is over"
                    )
                content = yield from self._run(asked)
            except CallFailed as failure:
                content, trajectory.errors = f"Error: {failure.brief}", trajectory.errors + 1
            trajectory.calls += 1
            results.append({"role": "tool", "name": asked.name or "unknown", "content": _as_text(content)})
            done = yield from self._is_done()
        return results, done

    def _run(self, asked: Call) -> Episode[str]:
        function, name = bind(asked, self.functions), str(asked.name)
        try:
            result = yield from call(self.caller, name, function)
        except CallFailed as failure:
            self.watch.note(name, failure)
            raise
        self.watch.note(name, None)
        text, pictures = yield from self._content_of(name, result)
        if pictures:
            raise CallFailed(f"{name} returned a picture, which this model cannot be shown")
        return text

    def _content_of(self, name: str, result: Any) -> Episode[tuple[str, tuple[Picture, ...]]]:
        if isinstance(result, str | int | float | list | tuple | dict | None):
            with contextlib.suppress(Exception):  # these need not wait for a turn among the user's calls
                return content_of(result)
        return (yield from call(self.caller, name, lambda: content_of(result)))

    def _is_done(self) -> Episode[bool]:
        def read() -> bool:
            done = getattr(self.environment, "done", False)
            return not callable(done) and bool(done)  # a method of that name is a tool

        if isinstance(done := inspect.getattr_static(self.environment, "done", None), bool):
            return done
        return self.environment is not None and (yield from call(self.caller, "done", read))


class Game(TurnTaking):
    """Plays a game that has Gymnasium's interface, with text for observations and actions."""

    name = "gym"
    _over = False

    def run(self, trajectory: Trajectory, change: Change | None) -> Episode[None]:
        yield from super().run(trajectory, change)
        if not self._over:
            self.note_limit(trajectory)
        if self.limit == "max_tokens":  # the rewards so far would pay the model to talk its way out of a loss
            raise CallFailed("the game ran out of tokens before it was over (rollout.max_tokens)")

    def reset(self, problem: Problem) -> Episode[str | None]:
        assert self.task.gym is not None
        given = finite_number(problem.columns.get("seed"))
        seed = self.seed % 2**31 if given is None else int(given)
        self.environment = game = yield from call(self.caller, "gym", self.task.gym)
        match (yield from call(self.caller, "reset", functools.partial(game.reset, seed=seed))):
            case (str(text), _):
                return f"\n\n{text}" if problem.prompt else text
            case other:
                raise CallFailed(f"reset returned {shown(other)}, not (text, info)")

    def respond(self, trajectory: Trajectory, sample: Sample) -> Episode[tuple[list[Message], bool]]:
        action = trajectory.chat.codec.text(sample)
        trajectory.messages.append({"role": "assistant", "content": action})
        match (yield from call(self.caller, "step", functools.partial(self.environment.step, action))):
            case (str() | None as text, reward, terminated, truncated, _):
                self.reward = (self.reward or 0.0) + as_reward(reward, "step")
                self._over = done = bool(terminated or truncated)
                return [{"role": "user", "content": _as_text(text or "")}] if text or not done else [], done
            case other:
                raise CallFailed(
                    f"step returned {shown(other)}, not (text, reward, terminated, truncated, info)"
                )


def row_of(problem: Problem) -> dict[str, Any]:
    """Copy a problem's row for the user's code, which may change it."""
    return copy.deepcopy({"prompt": problem.prompt} | row_for_users(problem))


def as_reward(value: Any, source: str) -> float:
    if isinstance(value, str | bytes) or (number := finite_number(value)) is None:
        raise CallFailed(f"{source} gave the reward {shown(value)}, which is not a finite number")
    return number


def _taken_by(function: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: cell for name, cell in row.items() if takes_all or name in parameters}


def _as_text(text: str) -> str:
    return text.encode(errors="replace").decode()  # half of a character would stop the tokenizer


def _appended(problem: Problem, text: str) -> Problem:
    if isinstance(problem.prompt, str):
        return dataclasses.replace(problem, prompt=problem.prompt + text)
    *before, last = problem.prompt
    if last["role"] == "system":
        return dataclasses.replace(
            problem, prompt=[*problem.prompt, {"role": "user", "content": text.lstrip("\n")}]
        )
    return dataclasses.replace(problem, prompt=[*before, last | {"content": last["content"] + text}])
