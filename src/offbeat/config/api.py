"""This module declares `api`, and the keys that it shares with a judge."""

import re
from dataclasses import dataclass
from typing import Any

from offbeat.config.fields import Section, setting
from offbeat.config.kinds import PositiveFloat, PositiveInt
from offbeat.errors import InputError

DEFAULT_CONCURRENCY = 16  # calls at a time, of a hosted model or an async function


@dataclass(frozen=True)
class Hosted(Section):
    """These keys name a model behind an OpenAI-style API."""

    base_url: str = setting(
        "", "It is the address of an OpenAI-style API, such as `http://127.0.0.1:8000/v1`."
    )
    model: str = setting("", "The API knows the model by this name.")
    key_env: str = setting("OPENAI_API_KEY", "This environment variable holds the key, if one is needed.")
    extra_body: dict[str, Any] | None = setting(
        None,
        "These fields are added to each request, such as `{reasoning_effort: low}`. A null one is taken out.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if missing := [key for key in ("base_url", "model", "prompt") if not getattr(self, key, True)]:
            raise InputError(f"{self.KEY[:-1]} has no {' or '.join(missing)}. Add {self.KEY}{missing[0]}.")
        if not self.key_env.isidentifier():  # it may be the key itself, so it is not shown
            raise InputError(f"{self.KEY}key_env must be the name of an environment variable, not a key.")
        if taken := {"model", "messages", "stream"}.intersection(self.extra_body or ()):
            raise InputError(f"{self.KEY}extra_body cannot set {min(taken)}, which offbeat sets. Remove it.")
        if not re.fullmatch(r"https?://[^@/?#\s]+(/[^?#\s]*)?", self.base_url):
            raise InputError(
                f"{self.KEY}base_url must look like http://host:port/v1. A key goes in the environment "
                f"variable {self.key_env}, since the config is stored with the run."
            )


@dataclass(frozen=True)
class Api(Hosted):
    KEY = "api."
    timeout: PositiveFloat = setting(600.0, "One reply may take this many seconds, with its retries.")
    concurrency: PositiveInt = setting(DEFAULT_CONCURRENCY, "This many requests are under way at a time.")


def refuse_api(api: object) -> None:
    if api:
        raise InputError(
            "api names a hosted model, which only `offbeat eval` and `offbeat sample` can use. Remove it, or "
            "set api=null."
        )
