"""An agent is a user's program that calls the model through the endpoint, as it would call a hosted one."""

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from offbeat.chat.renderer import Renderer
from offbeat.config import Config
from offbeat.config.fields import shown
from offbeat.envs.context import Context, NoRoom
from offbeat.envs.env import Env, as_reward, load_callable, row_of
from offbeat.envs.episodes import Episode, Wait
from offbeat.envs.exchanges import Exchange, Refusal, answer, no_room
from offbeat.envs.rollout import Envs
from offbeat.envs.template_options import renderer_for
from offbeat.envs.wire import ChatRequest
from offbeat.errors import InputError, require
from offbeat.records import Message, Problem, Segment
from offbeat.usercode import Call, Caller, CallFailed


class Agents(Envs):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.program = load_callable(config.agent, "agent", 3, "Write it as run(row, base_url, api_key).")

    @contextlib.contextmanager
    def running(self, renderer: Renderer, keep_for_rewards: bool) -> Iterator[None]:
        require("agent needs aiohttp, which", "aiohttp", "serve")
        from offbeat.envs.endpoint import Endpoint

        serving = Endpoint(str(self.config.model), self.config).serving(self.limits.agent_host)
        with serving as self.endpoint, super().running(renderer, False):
            yield

    def make(self, context: Context, caller: Caller) -> Env:
        return Agent(context, caller, self)

    def caller(self, seed: int) -> Caller:
        """Each program has a thread of its own, and the time limit is on its silences."""
        return Caller(math.inf, seed, threading.Semaphore())

    def first_prompt(self, problem: Problem) -> Episode[str | None]:
        yield from ()
        return "(The agent writes its own prompts.)"


@dataclasses.dataclass(frozen=True)
class _Answered:
    """This is an exchange that a later one may extend, with the segment as it left it, and that one's place."""

    history: list[Any]
    tools: Any
    renderer: Renderer  # which has the request's template options
    segment: Segment
    at: int


def _gist(message: Message) -> tuple[str, str, list[Any]]:
    """Reduces a message to what every client sends back unchanged."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), calls


class Agent(Env):
    """This runs the program with a key of its own. The program leads, and its requests are answered in turn."""

    name = "agent"

    def __init__(self, context: Context, caller: Caller, agents: Agents) -> None:
        super().__init__(context, caller)
        self.agents, self._renderer = agents, context.renderer
        self._answered: list[_Answered] = []
        self._refused_at: str | None = None  # the limit at which a request was refused
        self._spent = False  # the last turn used up the budget

    def play(self, prompt_ids: list[int]) -> Episode[None]:
        trajectory, endpoint, seconds = (
            self.trajectory,
            self.agents.endpoint,
            self.context.limits.tool_timeout,
        )
        with endpoint.new_key() as (key, inbox):
            run = functools.partial(self.agents.program, row_of(trajectory.problem), endpoint.base_url, key)
            (program := self.caller.submit("the agent", run)).add_done_callback(inbox.put)
            refused_since = math.inf  # a refusal ends no silence, or a program could retry it for ever
            while True:
                if not program.is_async:
                    inbox.next.add_done_callback(program.turn.__exit__)  # it then waits, and so cannot draw
                if not (yield Wait(inbox.next, seconds)):
                    raise CallFailed.late("the agent", seconds)
                if not isinstance(exchange := inbox.take(), Exchange):
                    break
                answered, now = (yield from self._answer(_with_draws(exchange, program))), time.monotonic()
                refused_since = math.inf if answered else min(refused_since, now)
                if now - refused_since > seconds:
                    brief = f"the agent retried a refused request for {seconds:g} s"
                    raise CallFailed(brief, f"{brief} (rollout.tool_timeout)")
        # A program that lets our refusal through has not broken: it has hit a limit with no verdict.
        value = None if self._refused_at and trajectory.turns and program.exception() else program.value()
        trajectory.stop_reason = self._refused_at or ("max_tokens" if self._spent else "done")
        if isinstance(value, Mapping):
            value = self._verdict_in(value)
        if value is None:
            self.note_limit()
        elif isinstance(value, str):
            trajectory.text, trajectory.text_is_returned = value, True
        else:
            trajectory.env_reward, trajectory.reward_is_final = as_reward(value, "the agent"), True

    def _verdict_in(self, returned: Mapping[str, Any]) -> Any:
        """Keeps a dict's rewards for each turn and its other entries, and gives its reward or else its text."""
        trajectory, rest = self.trajectory, dict(returned)
        reward, text = rest.pop("reward", None), rest.pop("text", None)
        reward = rest.pop("score", None) if reward is None else reward
        if (given := rest.pop("turn_rewards", None)) is not None:
            if not isinstance(given, list | tuple) or len(given) != len(trajectory.turns):
                raise CallFailed(
                    f"the agent gave the turn_rewards {shown(given)}, not a list with one for each of its "
                    f"{len(trajectory.turns)} turns"
                )
            given = [None if one is None else as_reward(one, "the agent") for one in given]
            pairs = zip(trajectory.turns, given, strict=True)
            trajectory.turns = [dataclasses.replace(turn, reward=one) for turn, one in pairs]
            trajectory.env_reward = math.fsum(filter(None, given))
        if not isinstance(text, str | None):
            raise CallFailed(f"the agent gave the text {shown(text)}, which is no string")
        if text is not None:
            trajectory.text, trajectory.text_is_returned = text, True
        trajectory.extra = rest
        return text if reward is None else as_reward(reward, "the agent")

    def _answer(self, exchange: Exchange) -> Episode[bool]:
        request, context, most = exchange.request, self.context, self.context.limits.max_turns
        if len(self.trajectory.turns) == most:
            self._refused_at = "max_turns"
            exchange.send(
                Refusal(400, "max_turns", f"The episode has had its {most} turns (rollout.max_turns).")
            )
            return False
        undo, answered = context.mark(), None
        try:
            context.renderer = renderer_for(self._renderer, request)
            messages = self._show(request)
            answered = yield from answer(context, exchange)
        except NoRoom:
            self._refused_at = "max_tokens"
            exchange.send(
                no_room(context, f"the episode's {context.sampling.max_tokens} tokens (rollout.max_tokens)")
            )
        except InputError as error:
            exchange.send(Refusal(400, "invalid_request", str(error)))
        if answered is None:
            undo()
        else:
            self._spent = answered.truncated and context.left < 1
            history = list(map(_gist, [*request.messages, self.trajectory.messages[-1]]))
            if self.agents.config.teacher:
                self._keep_conversation([*messages, self.trajectory.messages[-1]], request.tools)
            self._answered.append(
                _Answered(history, request.tools, context.renderer, context.segment, context.at)
            )
        return answered is not None

    def _keep_conversation(self, messages: list[Message], tools: Any) -> None:
        """Notes what the present segment spells, for another template. Turns not sampled in it get weight 0."""
        at = self.context.at
        own = {len(one.history) - 1 for one in self._answered if one.at == at} | {len(messages) - 1}
        marked = [
            one | {"weight": int(index in own)} if one["role"] == "assistant" else one
            for index, one in enumerate(messages)
        ]
        conversation = {"messages": marked, "tools": tools}
        self.trajectory.segments[at] = dataclasses.replace(self.context.segment, conversation=conversation)

    def _show(self, request: ChatRequest) -> list[Message]:
        """Continues the segment that these messages extend, with the ids that were sampled, or starts a new one."""
        trajectory, context, history = self.trajectory, self.context, list(map(_gist, request.messages))
        messages = [
            context.within_tool_tokens(one) if one["role"] == "tool" else one for one in request.messages
        ]
        problem = dataclasses.replace(trajectory.problem, prompt=messages, tools=request.tools)
        extended = [
            one
            for one in reversed(self._answered)
            if (one.tools, one.renderer) == (request.tools, context.renderer)
            and history[:-1][: len(one.history)] == one.history
            and all(role != "system" for role, *_ in history[len(one.history) :])  # templates put those first
        ]
        if earlier := max(extended, key=lambda one: len(one.history), default=None):
            context.at, count = earlier.at, len(earlier.history)
            if context.segment is not earlier.segment:  # another request has continued it already
                context.start(Segment(earlier.segment.ids))
            if not context.show(dataclasses.replace(problem, prompt=messages[: count - 1]), messages[count:]):
                raise NoRoom
            return messages
        context.open(problem)
        if trajectory.turns:
            trajectory.messages += messages
        else:
            trajectory.problem = problem
        return messages


def _with_draws(exchange: Exchange, program: Call) -> Exchange:
    """Puts a plain program's own state of `random` back in place just before it hears its answer."""

    def send(event: Any) -> None:
        if not isinstance(event, str) and not program.is_async:
            program.turn.renew()
        exchange.send(event)

    return dataclasses.replace(exchange, send=send)
