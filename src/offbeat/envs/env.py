"""An environment is the other side of one episode: `reset` opens it, and `step` answers each of the model's turns."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from offbeat.chat.messages import as_messages
from offbeat.config.fields import finite_number, shown
from offbeat.envs.context import Context, NoRoom
from offbeat.envs.episodes import Episode, call
from offbeat.errors import InputError
from offbeat.pictures import row_for_users
from offbeat.records import Message, Problem, Segment
from offbeat.samples import Sample
from offbeat.usercode import Caller, CallFailed, load_plugin, name_of

_LIMITS = ("max_turns", "max_tokens", "turn_tokens")


@dataclasses.dataclass(frozen=True)
class Step:
    """A step is what follows a turn. The episode also ends if there are no messages for the model to answer."""

    messages: list[Message] = dataclasses.field(default_factory=list)
    reward: float | None = None
    done: bool = False


class Env:
    """This plays one episode, and records it in `trajectory`. A subclass writes `reset` and `step`.

    Both are episodes, which reach the user's code through `self.call`. `CallFailed` says that this code broke.
    """

    name = "env"  # under which its reward is logged

    def __init__(self, context: Context, caller: Caller) -> None:
        self.context, self.caller, self.trajectory = context, caller, context.trajectory

    def reset(self) -> Episode[str | None]:
        """Starts afresh, and returns any text to append to the prompt."""
        yield from ()
        return None

    def step(self, sample: Sample) -> Episode[Step]:
        """Appends the model's turn to the trajectory's messages, and answers it."""
        yield from ()
        self.trajectory.messages.append({"role": "assistant", "content": self.trajectory.text})
        return Step()

    def call(self, name: str, function: Callable[[], Any]) -> Episode[Any]:
        return call(self.caller, name, function)

    def open(self, prompt_ids: list[int]) -> Episode[None]:
        """Resets, and shows the model its prompt. `prompt_ids` is that prompt if nothing has changed it."""
        trajectory, context = self.trajectory, self.context
        if text := (yield from self.reset()):
            trajectory.problem = _appended(trajectory.problem, _as_text(text))
        if not trajectory.problem.prompt:
            raise CallFailed(
                "reset returned no text and the row has no prompt, so the model has nothing to read"
            )
        if prompt_ids and not text and not context.change and context.renderer.template.has_template:
            context.start(Segment(prompt_ids, images=trajectory.problem.images))
        else:
            context.open(trajectory.problem)

    def play(self, prompt_ids: list[int]) -> Episode[None]:
        """Takes turns with the model until one of them is done or a limit is reached, and sets the stop reason."""
        yield from self.open(prompt_ids)
        trajectory, context = self.trajectory, self.context
        while True:
            try:
                sample = yield from context.take_turn()
            except NoRoom:
                raise CallFailed(
                    "with the text from reset, the prompt fills the model's whole context"
                ) from None
            assert sample is not None
            spent, problem = sample.truncated and context.left < 1, trajectory.problem
            before = dataclasses.replace(problem, prompt=[*as_messages(problem.prompt), *trajectory.messages])
            step = yield from self.step(sample)
            if step.reward is not None:
                trajectory.turns[-1] = dataclasses.replace(trajectory.turns[-1], reward=step.reward)
                trajectory.env_reward = (trajectory.env_reward or 0.0) + step.reward
            answers = [
                context.within_tool_tokens(x | {"content": _as_text(x["content"])}) for x in step.messages
            ]
            goes_on = bool(answers) and not step.done and len(trajectory.turns) < context.limits.max_turns
            if not (answers and context.show(before, answers, goes_on) and goes_on):
                reasons = {
                    "max_tokens": spent or goes_on,
                    "done": step.done,
                    "max_turns": answers,
                    "turn_tokens": sample.truncated,
                }
                trajectory.stop_reason = next((why for why, holds in reasons.items() if holds), "answered")
                return

    def note_limit(self) -> None:
        """Records the limit, if any, at which an episode that has no verdict of its own ended."""
        reason = self.trajectory.stop_reason
        self.trajectory.limit = reason if reason in _LIMITS else None


def load_callable(spec: Any, key: str, arguments: int, advice: str) -> Callable[..., Any]:
    """Loads the function or class that a config key names, and refuses one that cannot take these arguments."""
    code = load_plugin(spec, key)
    try:
        inspect.signature(code).bind(*range(arguments))
    except TypeError as error:
        raise InputError(f"{key}: {name_of(code)} cannot be called: {error}. {advice}") from None
    return code


def row_of(problem: Problem) -> dict[str, Any]:
    """Copies a problem's row for the user's code, which may change it."""
    return copy.deepcopy({"prompt": problem.prompt} | row_for_users(problem))


def as_reward(value: Any, source: str) -> float:
    if isinstance(value, str | bytes) or (number := finite_number(value)) is None:
        raise CallFailed(f"{source} gave the reward {shown(value)}, which is not a finite number")
    return number


def _as_text(text: str) -> str:
    return text.encode(errors="replace").decode()  # half of a character would stop the tokenizer


def _appended(problem: Problem, text: str) -> Problem:
    if isinstance(problem.prompt, str):
        return dataclasses.replace(problem, prompt=problem.prompt + text)
    *before, last = problem.prompt
    if last["role"] == "system":
        return dataclasses.replace(
            problem, prompt=[*before, last, {"role": "user", "content": text.lstrip("\n")}]
        )
    return dataclasses.replace(problem, prompt=[*before, last | {"content": last["content"] + text}])
