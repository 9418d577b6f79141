"""This module answers the endpoint's requests, for an agent that is being trained and for `offbeat serve`."""

import secrets
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from offbeat.chat.renderer import Renderer
from offbeat.config.schema import Rollout
from offbeat.envs.context import Context, NoRoom
from offbeat.envs.episodes import Episode, Sampling, Wait
from offbeat.envs.wire import ChatAnswer, ChatRequest
from offbeat.errors import InputError
from offbeat.records import Message, Problem, Trajectory
from offbeat.samples import Sample
from offbeat.seeds import derive_seed

_SERVED_TOKENS = 4096  # for a request to `offbeat serve` that sets no limit


@dataclass(frozen=True)
class Refusal:
    status: int
    code: str
    message: str


BAD_KEY = Refusal(401, "invalid_api_key", "The API key is wrong, or its episode has ended.")


@dataclass(frozen=True)
class Exchange:
    """An exchange is one request. `send` takes pieces of its text, and last the answer or a refusal."""

    request: ChatRequest
    send: Callable[[str | ChatAnswer | Refusal], None]
    hung_up: threading.Event


class Inbox:
    """Hands what other threads put in to one episode, in order."""

    def __init__(self) -> None:
        self._lock, self._closed = threading.Lock(), False
        self._futures: deque[Future[Any]] = deque([Future()])  # the last has not come yet

    def put(self, item: Any) -> bool:
        with self._lock:
            if not self._closed:
                self._futures.append(Future())
                self._futures[-2].set_result(item)
            return not self._closed

    @property
    def next(self) -> Future[Any]:
        return self._futures[0]

    def take(self) -> Any:
        return self._futures.popleft().result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        while self.next.done():
            if isinstance(item := self.take(), Exchange):
                item.send(BAD_KEY)


def answer(context: Context, exchange: Exchange) -> Episode[Sample | None]:
    """Samples a turn, and sends it. The result is None if the client hung up first."""
    request, renderer, before, sent = exchange.request, context.renderer, context.segment.ids, ""
    # The end of the text waits, since it may be half a character or the start of a stop text.
    held = max(map(len, request.stop), default=0)

    def stream(drawn: list[int]) -> None:
        nonlocal sent
        text = renderer.decode(drawn).rstrip("\ufffd")
        if len(text := text[: max(len(text) - held, 0)]) > len(sent):
            exchange.send(text[len(sent) :])
            sent = text

    # With tools on offer, only the whole turn shows what is text and what is a call.
    on_drawn = stream if request.stream and not request.tools else None
    sample = yield from context.take_turn(
        request.max_tokens, request.stop, cancelled=exchange.hung_up, on_drawn=on_drawn
    )
    if sample is not None:
        context.trajectory.messages.append(message := _read(context, before, sample, request))
        reason = "tool_calls" if "tool_calls" in message else "length" if sample.truncated else "stop"
        texts = [renderer.decode([token], special=True) for token in sample.token_ids if request.logprobs]
        logprobs = list(zip(texts, sample.logprobs or (), strict=False))
        exchange.send(ChatAnswer(message, reason, before, sample.token_ids, logprobs))
    return sample


def _read(context: Context, before: list[int], sample: Sample, request: ChatRequest) -> Message:
    trajectory, offered = context.trajectory, [schema["name"] for schema in request.tools or ()]
    message, calls = context.renderer.read(before, sample, request.tools) if request.tools else ({}, [])
    trajectory.tool_calls += len(calls)
    trajectory.tool_errors += sum(call.name not in offered or not call.closed for call in calls)
    if not request.tools or len(message.get("tool_calls", ())) < len(calls):  # none runs beside a broken one
        message = {"role": "assistant", "content": trajectory.text}
    for index, call in enumerate(message.get("tool_calls", ())):
        call.setdefault("id", f"{derive_seed(context.seed, len(trajectory.turns), index):016x}"[-9:])
    ends = [at for text in request.stop if (at := message["content"].find(text)) >= 0]
    return message | {"content": message["content"][: min(ends, default=None)]}


def no_room(context: Context, budget: str) -> Refusal:
    renderer = context.renderer
    if not renderer.fits(len(context.segment.ids) + 1):
        budget = f"the model's context of {renderer.context} tokens"
    return Refusal(
        400, "context_length_exceeded", f"The messages leave no room for an answer within {budget}."
    )


def serve_forever(inbox: Inbox, renderer: Renderer, start: Callable[[Episode[None]], None]) -> Episode[None]:
    """Starts an episode for each request that comes."""
    while True:
        yield Wait(inbox.next)
        while inbox.next.done():
            start(_serve_one(inbox.take(), renderer))


def _serve_one(exchange: Exchange, renderer: Renderer) -> Episode[None]:
    """Answers a request that belongs to no run, with the client's own temperature and seed."""
    asked = exchange.request
    seed, temperature = secrets.randbits(63) if asked.seed is None else asked.seed, asked.temperature
    budget = min(asked.max_tokens or _SERVED_TOKENS, renderer.context or _SERVED_TOKENS)
    sampling = Sampling(budget, 1.0 if temperature is None else temperature * (temperature >= 1e-5))
    problem = Problem(asked.messages, origin="the request", tools=asked.tools)
    context = Context(Trajectory(problem), renderer, Rollout(), sampling, seed)
    try:
        context.open(problem)
        yield from answer(context, exchange)
    except NoRoom:
        exchange.send(no_room(context, "the context"))
    except InputError as error:
        exchange.send(Refusal(400, "invalid_request", str(error)))
