"""Gives episodes a renderer."""

from offbeat.chat.renderer import Renderer
from offbeat.config import Data
from offbeat.records import Message, Problem
from offbeat.rollouts.single_turn import Codec


class Chat(Renderer):
    def __init__(self, codec: Codec, data: Data, end_tokens: frozenset[int]) -> None:
        super().__init__(codec.tokenizer, data, codec.context, end_tokens)
        self.codec = codec

    def between(self, last_id: int, messages: list[Message], then_model: bool = True) -> list[int]:  # type: ignore[override]
        return super().between(Problem("Hello"), last_id, messages, then_model)
