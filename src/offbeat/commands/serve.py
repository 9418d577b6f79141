"""`offbeat serve` puts a model or a run behind OpenAI's chat API."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from offbeat.commands.weights import Step, choose_weights, runner_of
from offbeat.config import ModelSettings, load_config
from offbeat.errors import require
from offbeat.rewards import Scorer


def serve(
    model_or_run: str,
    overrides: Mapping[str, Any],
    port: int,
    on_ready: Callable[[str], None],
    step: Step = None,
) -> None:
    """Answer OpenAI's chat requests until interrupted. `on_ready` is given the base URL."""
    _, base, weights = choose_weights(model_or_run, overrides, step)
    config = load_config(base, overrides)
    require("offbeat serve needs aiohttp, which", "aiohttp", "serve")
    from offbeat.envs.endpoint import Endpoint
    from offbeat.envs.exchanges import Inbox, serve_forever
    from offbeat.inputs.reading import load_renderer

    renderer, endpoint = load_renderer(ModelSettings.of(config), config.data), Endpoint(model_or_run)
    inbox = endpoint.inboxes[os.environ.get("OFFBEAT_API_KEY") or None] = Inbox()
    with (
        endpoint.serving(port),  # before the weights, since the port may be taken
        runner_of(weights, config, renderer.tokenizer, Scorer(())) as runner,
    ):
        on_ready(endpoint.base_url)
        runner.run(serve_forever(inbox, renderer, runner.start))
