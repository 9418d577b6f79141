"""Answers the endpoint's requests, for an agent that is being trained and for `offbeat serve`."""

import dataclasses
import functools
import secrets
from collections.abc import Callable
from typing import Any

from offbeat.config.schema import Rollout
from offbeat.errors import InputError
from offbeat.records import Message, Problem
from offbeat.rollouts.agents.chat import Chat
from offbeat.rollouts.agents.endpoint import Endpoint, Exchange, Inbox, Refusal
from offbeat.rollouts.agents.task import Task
from offbeat.rollouts.agents.trajectory import NoRoom, OpenRow, Trajectory
from offbeat.rollouts.agents.wire import ChatAnswer, ChatRequest
from offbeat.rollouts.agents.worlds import Change, World, as_reward, row_of
from offbeat.rollouts.runner import Episode, Wait
from offbeat.samples import Request, Sample
from offbeat.seeds import derive_seed
from offbeat.usercode import Call, Caller, CallFailed

_SERVED_TOKENS = 4096  # for a request to `offbeat serve` that sets no limit


@dataclasses.dataclass(frozen=True)
class _Answered:
    """This is an exchange that a later one may extend, with the row that it left and that row's length then."""

    history: list[Any]
    tools: Any
    row: OpenRow
    length: int


def _gist(message: Message) -> tuple[str, str, list[Any]]:
    """Reduce a message to what every client sends back unchanged."""
    return (
        message["role"],
        message["content"].strip(),
        [call["function"] for call in message.get("tool_calls", ())],
    )


class Program(World):
    """Runs the user's program with a key of its own, and answers its requests one at a time."""

    name = "agent"

    def __init__(self, task: Task, caller: Caller, seed: int, endpoint: Endpoint) -> None:
        super().__init__(task, caller, seed)
        self.endpoint = endpoint
        self._answered: list[_Answered] = []
        self._refused_at: str | None = None  # the limit at which a request was refused

    def run(self, trajectory: Trajectory, change: Change | None) -> Episode[None]:
        agent, row = self.task.agent, row_of(trajectory.problem)
        assert agent is not None
        with self.endpoint.new_key() as (key, inbox):
            ended = self.caller.submit(
                "the agent", functools.partial(agent, row, self.endpoint.base_url, key)
            )
            ended.add_done_callback(inbox.put)
            while True:
                if not ended.is_async:
                    inbox.next.add_done_callback(ended.turn.__exit__)  # it then waits, and so cannot draw
                if not (yield Wait(inbox.next, seconds := trajectory.limits.tool_timeout)):
                    raise CallFailed.late("the agent", seconds)
                if not isinstance(exchange := inbox.take(), Exchange):
                    break
                yield from self._answer(trajectory, _with_draws(exchange, ended), change)
        # A program that lets our refusal through has not broken: it has hit a limit with no verdict.
        value = None if self._refused_at and trajectory.turns and ended.exception() else ended.value()
        if isinstance(value, str):
            self.final_text = value
        elif value is not None:
            self.reward, self.reward_is_final = as_reward(value, "the agent"), True
        spent = trajectory.last_turn.truncated and trajectory.left < 1
        trajectory.stop_reason = self._refused_at or ("max_tokens" if spent else "done")
        if value is None:
            self.note_limit(trajectory)

    def _answer(self, trajectory: Trajectory, exchange: Exchange, change: Change | None) -> Episode[None]:
        request, limits = exchange.request, trajectory.limits
        if trajectory.turns == limits.max_turns:
            self._refused_at = "max_turns"
            return exchange.send(
                Refusal(
                    400, "max_turns", f"The episode has had its {limits.max_turns} turns (rollout.max_turns)."
                )
            )
        undo = trajectory.mark()
        try:
            self._show(trajectory, request, change)
            answer = yield from _take_turn(trajectory, exchange)
        except NoRoom:
            answer, self._refused_at = None, "max_tokens"
            exchange.send(
                _no_room(
                    trajectory, f"the episode's {trajectory.request.max_tokens} tokens (rollout.max_tokens)"
                )
            )
        except InputError as error:
            answer = None
            exchange.send(Refusal(400, "invalid_request", str(error)))
        if answer is None:
            return undo()
        history = list(map(_gist, [*request.messages, answer]))
        self._answered.append(_Answered(history, request.tools, trajectory.row, len(trajectory.row.ids)))
        return None

    def _show(self, trajectory: Trajectory, request: ChatRequest, change: Change | None) -> None:
        """Continue the row whose exchange these messages extend, with the ids that were sampled, or start a new one."""
        history = list(map(_gist, request.messages))
        messages = [
            trajectory.within_tool_tokens(one) if one["role"] == "tool" else one for one in request.messages
        ]
        extended = [
            one
            for one in reversed(self._answered)
            if one.tools == request.tools
            and history[:-1][: len(one.history)] == one.history
            and all(role != "system" for role, *_ in history[len(one.history) :])  # templates put those first
        ]
        if earlier := max(extended, key=lambda one: len(one.history), default=None):
            trajectory.row = earlier.row
            if len(earlier.row.ids) > earlier.length:  # another request has continued it already
                trajectory.start_row(earlier.row.ids[: earlier.length])
            if not trajectory.show(messages[len(earlier.history) :]):
                raise NoRoom
            return
        problem = dataclasses.replace(trajectory.problem, prompt=messages, tools=request.tools)
        trajectory.start_row(trajectory.chat.opening(change(problem) if change else problem))
        if trajectory.turns:
            trajectory.messages += messages
        else:
            trajectory.problem = problem


def _with_draws(exchange: Exchange, program: Call) -> Exchange:
    """Puts a program's own state of `random` back in place just before it hears its answer."""

    def send(event: Any) -> None:
        if not isinstance(event, str) and not program.is_async:
            program.turn.renew()
        exchange.send(event)

    return dataclasses.replace(exchange, send=send)


def serve_forever(inbox: Inbox, chat: Chat, start: Callable[[Episode[None]], None]) -> Episode[None]:
    """Start an episode for each request that comes."""
    while True:
        yield Wait(inbox.next)
        while inbox.next.done():
            start(_serve_one(inbox.take(), chat))


def _serve_one(exchange: Exchange, chat: Chat) -> Episode[None]:
    """Answer a request that belongs to no run, with the client's own temperature and seed."""
    asked = exchange.request
    seed, temperature = secrets.randbits(63) if asked.seed is None else asked.seed, asked.temperature
    budget = min(asked.max_tokens or _SERVED_TOKENS, chat.codec.context or _SERVED_TOKENS)
    request = Request([], [seed], budget, 1.0 if temperature is None else temperature * (temperature >= 1e-5))
    trajectory = Trajectory(
        chat, Problem(asked.messages, origin="the request", tools=asked.tools), request, Rollout()
    )
    try:
        trajectory.start_row(chat.opening(trajectory.problem))
        yield from _take_turn(trajectory, exchange)
    except NoRoom:
        exchange.send(_no_room(trajectory, "the context"))
    except InputError as error:
        exchange.send(Refusal(400, "invalid_request", str(error)))


def _no_room(trajectory: Trajectory, budget: str) -> Refusal:
    length, codec = len(trajectory.row.ids), trajectory.chat.codec
    limit = budget if codec.fits(length + 1) else f"the model's context of {codec.context} tokens"
    return Refusal(
        400, "context_length_exceeded", f"The messages leave no room for an answer within {limit}."
    )


def _take_turn(trajectory: Trajectory, exchange: Exchange) -> Episode[Message | None]:
    """Sample and send an answer. The result is None if the client hung up first."""
    request, codec, context, sent = exchange.request, trajectory.chat.codec, trajectory.row.ids, ""
    # The end of the text waits, since it may be half a character or the start of a stop text.
    held = max(map(len, request.stop), default=0)

    def stream(drawn: list[int]) -> None:
        nonlocal sent
        text = codec.decode(drawn).rstrip("\ufffd")
        if len(text := text[: max(len(text) - held, 0)]) > len(sent):
            exchange.send(text[len(sent) :])
            sent = text

    # With tools on offer, only the whole turn shows what is text and what is a call.
    on_drawn = stream if request.stream and not request.tools else None
    sample = yield from trajectory.take_turn(
        request.max_tokens, request.stop, cancelled=exchange.hung_up, on_drawn=on_drawn
    )
    if sample is None:
        return None
    message = _read(trajectory, context, sample, request)
    trajectory.messages.append(message)
    reason = "tool_calls" if "tool_calls" in message else "length" if sample.truncated else "stop"
    texts = [codec.decode([token], special=True) for token in sample.token_ids] if request.logprobs else []
    exchange.send(
        ChatAnswer(
            message, reason, context, sample.token_ids, list(zip(texts, sample.logprobs or (), strict=False))
        )
    )
    return message


def _read(trajectory: Trajectory, context: list[int], sample: Sample, request: ChatRequest) -> Message:
    chat = trajectory.chat
    message, calls = chat.read(context, sample, request.tools) if request.tools else ({}, [])
    trajectory.calls += len(calls)
    offered = [schema["name"] for schema in request.tools or ()]
    trajectory.errors += sum(call.name not in offered or not call.closed for call in calls)
    if not request.tools or len(message.get("tool_calls", ())) < len(calls):  # none runs beside a broken one
        message = {"role": "assistant", "content": chat.codec.text(sample)}
    for index, call in enumerate(message.get("tool_calls", ())):
        call["id"] = f"{derive_seed(*trajectory.request.seeds, trajectory.turns, index):016x}"[-9:]
    ends = [at for text in request.stop if (at := message["content"].find(text)) >= 0]
    return message | {"content": message["content"][: min(ends, default=None)]}
