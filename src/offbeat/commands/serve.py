"""`offbeat serve` puts a model or a run behind the chat APIs of OpenAI and Anthropic."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from offbeat.commands.weights import Step, choose_weights, runner_of
from offbeat.config import ModelSettings, load_config
from offbeat.errors import InputError, require
from offbeat.rewards import Scorer


def serve(
    model_or_run: str,
    overrides: Mapping[str, Any],
    port: int,
    on_ready: Callable[[str], None],
    step: Step = None,
    host: str = "127.0.0.1",
) -> None:
    """Answer chat requests until interrupted. `on_ready` is given the base URL."""
    _, base, weights = choose_weights(model_or_run, overrides, step)
    config = load_config(base, overrides)
    require("offbeat serve needs aiohttp, which", "aiohttp", "serve")
    from offbeat.envs.endpoint import LOOPBACK, Endpoint
    from offbeat.envs.exchanges import Inbox, serve_forever
    from offbeat.inputs.reading import load_renderer

    key = os.environ.get("OFFBEAT_API_KEY", "").strip() or None
    if key is None and not LOOPBACK.fullmatch(host):
        raise InputError(
            f"Other machines could reach --host {host!r}, so it needs a key. Set OFFBEAT_API_KEY to a secret."
        )
    renderer, endpoint = load_renderer(ModelSettings.of(config), config.data), Endpoint(model_or_run, config)
    inbox = endpoint.inboxes[key] = Inbox()
    with (
        endpoint.serving(host, port),  # before the weights, since the port may be taken
        runner_of(weights, config, renderer.tokenizer, Scorer(())) as runner,
    ):
        on_ready(endpoint.base_url)
        runner.run(serve_forever(inbox, renderer, runner.start))
