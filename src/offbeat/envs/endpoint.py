"""Serves OpenAI's chat API on loopback. The server only passes requests on, and episodes answer them."""

import asyncio
import contextlib
import json
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self

from aiohttp import web

from offbeat.envs import wire
from offbeat.envs.exchanges import BAD_KEY, Exchange, Inbox, Refusal
from offbeat.errors import InputError
from offbeat.usercode.loop import start_loop

_MOST_BYTES = 8 * 2**20  # in a request, which is some two million tokens


class Endpoint:
    def __init__(self, model: str) -> None:
        self.model, self.base_url = model, ""
        self.inboxes: dict[str | None, Inbox] = {}  # by API key; that under None takes any key
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def serving(self, port: int = 0) -> Iterator[Self]:
        app = web.Application(client_max_size=_MOST_BYTES, middlewares=[_errors_as_json])
        app.add_routes(
            [web.get("/v1/models", self._models), web.post("/v1/chat/completions", self._complete)]
        )
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

        async def start() -> None:
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()

        # The server has a loop of its own, since an async agent may block the one that users' code shares.
        with contextlib.ExitStack() as stack:
            stack.callback((loop := start_loop()).call_soon_threadsafe, loop.stop)
            try:
                asyncio.run_coroutine_threadsafe(start(), loop).result()
            except (OSError, OverflowError) as error:
                raise InputError(
                    f"Cannot listen on port {port}: {error}. Choose another with --port."
                ) from None
            self.base_url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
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

    def _inbox(self, http: web.Request) -> Inbox | None:
        key = http.headers.get("Authorization", "").removeprefix("Bearer ")
        return self.inboxes.get(key) or self.inboxes.get(None)

    async def _models(self, http: web.Request) -> web.Response:
        if not self._inbox(http):
            return _refused(BAD_KEY)
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "offbeat"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        if not (inbox := self._inbox(http)):
            return _refused(BAD_KEY)
        request = wire.read_request(await http.read(), self._warned)
        events: asyncio.Queue[Any] = asyncio.Queue()
        loop, hung_up = asyncio.get_running_loop(), threading.Event()

        def send(event: Any) -> None:
            if not hung_up.is_set():
                loop.call_soon_threadsafe(events.put_nowait, event)

        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self.model}
        try:
            event = await events.get() if inbox.put(Exchange(request, send, hung_up)) else BAD_KEY
            if isinstance(event, Refusal):
                return _refused(event)
            if not request.stream:
                return web.json_response(wire.completion(event, request, head))
            stream, sent = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), ""
            with contextlib.suppress(ConnectionError):
                await stream.prepare(http)
                while isinstance(event, str):
                    await _write(stream, json.dumps(wire.text_chunk(event, head, first=not sent)))
                    sent, event = sent + event, await events.get()
                await _write(stream, *map(json.dumps, wire.last_chunks(event, request, head, sent)), "[DONE]")
            return stream
        finally:
            hung_up.set()  # aiohttp cancels this handler when the client goes


async def _write(stream: web.StreamResponse, *events: str) -> None:
    await stream.write("".join(f"data: {event}\n\n" for event in events).encode())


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
        offered = "This server offers GET /v1/models and POST /v1/chat/completions."
        return _refused(Refusal(error.status, "unknown_url", f"{error.reason}. {offered}"))
