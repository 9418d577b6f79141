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
from offbeat.envs.constraints import Constraint, call_closers
from offbeat.envs.context import Context, NoRoom
from offbeat.envs.episodes import Episode, Sampling, Wait
from offbeat.envs.template_options import renderer_for
from offbeat.envs.wire import ChatAnswer, ChatRequest, Json, token_logprob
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
    """An exchange is one choice of a request. `send` takes pieces of its text, and last the answer or a refusal."""

    request: ChatRequest
    send: Callable[[str | ChatAnswer | Refusal], None]
    hung_up: threading.Event
    choice: int = 0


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

    constraint = Constraint(renderer, request, before) if request.is_constrained else None
    # Only the whole turn shows what is text, what is a call, and what is thinking before JSON.
    on_drawn = stream if request.stream and not request.tools and not constraint else None
    closers = call_closers(renderer) if request.tools and not request.parallel and not constraint else ()
    sample = yield from context.take_turn(
        request.max_tokens,
        request.stop + closers,
        grammar=constraint.grammar if constraint else None,
        top_logprobs=request.top_logprobs,
        cancelled=exchange.hung_up,
        on_drawn=on_drawn,
    )
    if sample is None:
        return None
    message = _read(context, before, sample, request, constraint)
    text = message["content"]
    stop = min((one for one in request.stop if one in text), key=text.find, default=None)
    context.trajectory.messages.append(
        message := message | {"content": text.partition(stop)[0] if stop else text}
    )
    # A schema that is too much for llguidance's limits can end a turn early.
    is_cut = sample.truncated or (constraint and not stop and not constraint.is_met_by(sample.token_ids))
    reason = "tool_calls" if "tool_calls" in message else "length" if is_cut else "stop"
    logprobs = _logprobs(renderer, sample, request.top_logprobs) if request.logprobs else []
    exchange.send(ChatAnswer(message, reason, stop, before, sample.token_ids, logprobs))
    return sample


def _read(
    context: Context, before: list[int], sample: Sample, request: ChatRequest, constraint: Constraint | None
) -> Message:
    trajectory, offered = context.trajectory, [schema["name"] for schema in request.tools or ()]
    message, calls = context.renderer.read(before, sample, request.tools) if request.tools else ({}, [])
    if constraint and not request.forced and not any(call.name in offered for call in calls):
        return constraint.answer(sample.token_ids)
    trajectory.tool_calls += len(calls)
    trajectory.tool_errors += sum(call.name not in offered or not call.closed for call in calls)
    if not request.tools or len(message.get("tool_calls", ())) < len(calls):  # none runs beside a broken one
        return {"role": "assistant", "content": trajectory.text}
    if calls and not request.parallel:  # a form without a closer cannot be stopped after its first call
        del message["tool_calls"][1:]
    for index, call in enumerate(message.get("tool_calls", ())):
        if constraint or "id" not in call:  # a grammar's ids are the same in every turn
            call["id"] = f"{derive_seed(context.seed, len(trajectory.turns), index):016x}"[-9:]
    return message


def _logprobs(renderer: Renderer, sample: Sample, count: int) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        return token_logprob(renderer.decode([token], special=True), logprob)

    tops = sample.top_logprobs or [[]] * len(sample.token_ids)
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top[:count]]}
        for token, logprob, top in zip(sample.token_ids, sample.logprobs or (), tops, strict=False)
    ]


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
    """Answers a request that belongs to no run, with the client's own settings for sampling."""
    asked = exchange.request
    seed = secrets.randbits(63) if asked.seed is None else asked.seed
    seed = derive_seed(seed, "choice", exchange.choice) if exchange.choice else seed
    budget = min(asked.max_tokens or _SERVED_TOKENS, renderer.context or _SERVED_TOKENS)
    sampling = Sampling(budget, asked.temperature * (asked.temperature >= 1e-5), truncation=asked.truncation)
    problem = Problem(asked.messages, origin="the request", tools=asked.tools)
    context = Context(Trajectory(problem), renderer, Rollout(), sampling, seed)
    try:
        context.renderer = renderer_for(renderer, asked)
        context.open(problem)
        yield from answer(context, exchange)
    except NoRoom:
        exchange.send(no_room(context, "the context"))
    except InputError as error:
        exchange.send(Refusal(400, "invalid_request", str(error)))
