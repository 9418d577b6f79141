"""`offbeat serve` puts a model or a run behind OpenAI's chat API."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from offbeat.commands.weights import Step, choose_weights, runner_of
from offbeat.config import ModelSettings, load_config
from offbeat.inputs.reading import require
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
    from offbeat import models
    from offbeat.rollouts.agents.chat import Chat
    from offbeat.rollouts.agents.endpoint import Endpoint, Inbox
    from offbeat.rollouts.agents.program import serve_forever
    from offbeat.rollouts.single_turn import Codec

    tokenizer, endpoint = models.load_tokenizer(ModelSettings.of(config)), Endpoint(model_or_run)
    codec = Codec(tokenizer, models.context_length(models.load_architecture(ModelSettings.of(config))))
    chat = Chat(codec, config.data, models.loading.load_end_tokens(ModelSettings.of(config), tokenizer))
    inbox = endpoint.inboxes[os.environ.get("OFFBEAT_API_KEY") or None] = Inbox()
    with (
        endpoint.serving(port),  # before the weights, since the port may be taken
        runner_of(weights, config, tokenizer, Scorer(())) as runner,
    ):
        on_ready(endpoint.base_url)
        runner.run(serve_forever(inbox, chat, runner.start))
