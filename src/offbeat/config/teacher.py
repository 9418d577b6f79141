"""This module declares the keys under `teacher`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from offbeat.config.api import Hosted
from offbeat.config.fields import Section, setting
from offbeat.config.kinds import PositiveFloat, parse_model
from offbeat.errors import InputError


class _Server(Hosted):
    KEY = "teacher."


@dataclass(frozen=True)
class Teacher(Section):
    KEY = "teacher."
    model: str | None = setting(
        None, "The teacher is a hub id, or the folder of a model, an adapter or a run.", parse=parse_model
    )
    weight: PositiveFloat = setting(1.0, "Each token's advantage gains this times log teacher − log student.")
    base_url: str | None = setting(
        None, "A vLLM server at this address scores the tokens, and only the tokenizer of `model` is loaded."
    )
    key_env: str = setting("VLLM_API_KEY", "This environment variable holds the server's key, if it has one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise InputError("teacher has no model. Add teacher.model, which a server's teacher needs too.")
        self.server()

    @classmethod
    def parse(cls, value: Any) -> Self:
        return super().parse(as_section(value))

    def server(self) -> Hosted | None:
        return _Server(self.base_url, str(self.model), self.key_env) if self.base_url else None


def as_section(value: Any) -> Any:
    """Lets a name, a path or a `Run` stand for `{model: …}`."""
    named = value if isinstance(value, Mapping | Teacher) else getattr(value, "path", value)
    return {"model": named} if isinstance(named, str | os.PathLike) else value
