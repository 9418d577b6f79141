"""Serves the chat APIs of OpenAI and Anthropic. The server only passes requests on, and episodes answer them."""

import asyncio
import contextlib
import functools
import re
import secrets
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Self

from aiohttp import web

from offbeat.config import Config
from offbeat.envs import wire
from offbeat.envs.exchanges import BAD_KEY, Exchange, Inbox, Refusal
from offbeat.envs.messages_api import Messages
from offbeat.envs.responses_api import Responses
from offbeat.envs.wire import ChatAnswer, ChatCompletions, ChatRequest
from offbeat.errors import InputError
from offbeat.usercode.loop import start_loop

_MOST_BYTES = 8 * 2**20  # in a request, which is some two million tokens
# Anthropic's client adds /v1 to a base URL, and ours ends in it already.
_APIS = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": Messages,
    "v1/messages": Messages,
}
LOOPBACK = re.compile(r"(?:localhost|127(?:\.\d{1,3}){3}|::1|\[::1\])(?::\d+)?", re.IGNORECASE)
_FOREIGN = Refusal(
    403,
    "forbidden",
    "Without a key, this server answers no web page, and only to a loopback name. Set OFFBEAT_API_KEY.",
)


class Endpoint:
    def __init__(self, model: str, config: Config) -> None:
        self.model, self.base_url, self.config = model, "", config
        self.inboxes: dict[str | None, Inbox] = {}  # by API key; that under None takes any key

    @contextlib.contextmanager
    def serving(self, host: str, port: int = 0) -> Iterator[Self]:
        app = web.Application(client_max_size=_MOST_BYTES, middlewares=[_errors_as_json])
        app.router.add_get("/v1/models", self._models)
        for path, api in _APIS.items():
            app.router.add_post(f"/v1/{path}", functools.partial(self._complete, api))
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

        async def start() -> None:
            await runner.setup()
            await web.TCPSite(runner, host, port, backlog=4096).start()

        # The server has a loop of its own, since an async agent may block the one that users' code shares.
        with contextlib.ExitStack() as stack:
            stack.callback((loop := start_loop()).call_soon_threadsafe, loop.stop)
            try:
                asyncio.run_coroutine_threadsafe(start(), loop).result()
            except (OSError, OverflowError, ValueError) as error:
                raise InputError(
                    f"Cannot listen on port {port} of {host!r}: {error}. Choose another --port or address."
                ) from None
            address, port = runner.addresses[0][:2]
            address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
            self.base_url = (
                f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
            )
            try:
                yield self
            finally:
                asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()

    @contextlib.contextmanager
    def new_key(self) -> Iterator[tuple[str, Inbox]]:
        key = f"offbeat-{secrets.token_hex(16)}"
        self.inboxes[key] = Inbox()
        try:
            yield key, self.inboxes[key]
        finally:
            self.inboxes.pop(key).close()

    def _inbox(self, http: web.Request) -> Inbox | Refusal:
        if None not in self.inboxes:
            bearer = http.headers.get("Authorization", "").removeprefix("Bearer ")
            return self.inboxes.get(bearer) or self.inboxes.get(http.headers.get("X-Api-Key", ""), BAD_KEY)
        # Any page in the user's browser can post here, and can read the answer if its own name points here.
        return (
            self.inboxes[None] if LOOPBACK.fullmatch(http.host) and "Origin" not in http.headers else _FOREIGN
        )

    async def _models(self, http: web.Request) -> web.Response:
        if isinstance(inbox := self._inbox(http), Refusal):
            return _refused(inbox)
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "offbeat"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, api: type[ChatCompletions], http: web.Request) -> web.StreamResponse:
        if isinstance(inbox := self._inbox(http), Refusal):
            return _refused(inbox)
        reply = api(await http.read(), self.model)
        _check_engine(reply.request, self.config)
        events: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        loop, hung_up = asyncio.get_running_loop(), threading.Event()

        def send(choice: int, event: Any) -> None:
            if not hung_up.is_set():
                loop.call_soon_threadsafe(events.put_nowait, (choice, event))

        try:
            for choice in range(reply.request.n):
                if not inbox.put(Exchange(reply.request, functools.partial(send, choice), hung_up, choice)):
                    return _refused(BAD_KEY)
            return await _respond(http, reply, events)
        finally:
            hung_up.set()  # aiohttp cancels this handler when the client goes


def _check_engine(request: ChatRequest, config: Config) -> None:
    """Refuses what only our own engine can do, or only a model that runs here."""
    constraint = {"response_format": request.schema is not None, "tool_choice": request.forced}
    local = {
        name: getattr(request, name)
        for name in ("reasoning_effort", "chat_template_kwargs", "logprobs", "return_token_ids")
    }
    local["parallel_tool_calls"] = request.tools and not request.parallel
    unmet = constraint | local if config.api else constraint if config.rollout.engine == "vllm" else {}
    if name := next(filter(unmet.get, unmet), None):
        setting = "api" if config.api else "rollout.engine=vllm"
        raise InputError(f"Under {setting}, the endpoint cannot obey {name}. Leave it out.")


async def _respond(
    http: web.Request, reply: ChatCompletions, events: asyncio.Queue[tuple[int, Any]]
) -> web.StreamResponse:
    """Waits for every choice. A stream opens with its first text, so that a refusal still has its status."""
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    found, sent = dict[int, ChatAnswer](), [""] * reply.request.n

    async def write(lines: Iterable[str]) -> None:
        with contextlib.suppress(ConnectionError):
            opening = [] if stream.prepared else list(reply.opening())
            await stream.prepare(http)
            await stream.write("".join([*opening, *lines]).encode())

    while len(found) < len(sent):
        choice, event = await events.get()
        if isinstance(event, ChatAnswer):
            found[choice] = event
        elif isinstance(event, str):
            await write(reply.piece(choice, event, first=not sent[choice]))
            sent[choice] += event
        elif stream.prepared:
            await write([wire.event(wire.error(event.message, event.code))])
            return stream
        else:
            return _refused(event)
    answers = [found[choice] for choice in sorted(found)]
    if not reply.request.stream:
        return web.json_response(reply.whole(answers))
    await write(reply.ending(answers, sent))
    return stream


def _refused(refusal: Refusal) -> web.Response:
    return web.json_response(wire.error(refusal.message, refusal.code), status=refusal.status)


@web.middleware
async def _errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except InputError as error:
        return _refused(Refusal(400, "invalid_request", str(error)))
    except web.HTTPRequestEntityTooLarge:
        return _refused(
            Refusal(413, "request_too_large", f"The request is larger than {_MOST_BYTES >> 20} MiB.")
        )
    except web.HTTPException as error:
        offered = (
            "This server offers GET /v1/models and POST /v1/chat/completions, /v1/responses and /v1/messages."
        )
        return _refused(Refusal(error.status, "unknown_url", f"{error.reason}. {offered}"))
