"""A game has Gymnasium's interface, with text for observations and actions."""

from collections.abc import Callable
from typing import Any

from offbeat.config import Config
from offbeat.config.fields import finite_number, shown
from offbeat.envs.context import Context
from offbeat.envs.env import Env, Step, as_reward, load_callable
from offbeat.envs.episodes import Episode
from offbeat.envs.rollout import Envs
from offbeat.samples import Sample
from offbeat.usercode import Caller, CallFailed


class Games(Envs):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        advice = "Write a function or class that makes one game from no arguments."
        self.new_game = load_callable(config.gym, "gym", 0, advice)

    def make(self, context: Context, caller: Caller) -> Env:
        return Game(context, caller, self.new_game)


class Game(Env):
    name = "gym"

    def __init__(self, context: Context, caller: Caller, new_game: Callable[[], Any]) -> None:
        super().__init__(context, caller)
        self.new_game, self.over = new_game, False

    def reset(self) -> Episode[str | None]:
        problem = self.trajectory.problem
        given = finite_number(problem.columns.get("seed"))
        seed = self.trajectory.seed % 2**31 if given is None else int(given)
        self.trajectory.environment = game = yield from self.call("gym", self.new_game)
        match (yield from self.call("reset", lambda: game.reset(seed=seed))):
            case (str(text), _):
                return f"\n\n{text}" if problem.prompt else text
            case other:
                raise CallFailed(f"reset returned {shown(other)}, not (text, info)")

    def step(self, sample: Sample) -> Episode[Step]:
        yield from super().step(sample)
        game, action = self.trajectory.environment, self.trajectory.text
        match (yield from self.call("step", lambda: game.step(action))):
            case (str() | None as text, reward, terminated, truncated, _):
                self.over = bool(terminated or truncated)
                messages = [{"role": "user", "content": text or ""}] if text or not self.over else []
                return Step(messages, as_reward(reward, "step"), self.over)
            case other:
                raise CallFailed(
                    f"step returned {shown(other)}, not (text, reward, terminated, truncated, info)"
                )

    def play(self, prompt_ids: list[int]) -> Episode[None]:
        yield from super().play(prompt_ids)
        if not self.over:
            self.note_limit()
        if (
            self.trajectory.limit == "max_tokens"
        ):  # its rewards so far would pay for talking through a lost game
            raise CallFailed("the game ran out of tokens before it was over (rollout.max_tokens)")
