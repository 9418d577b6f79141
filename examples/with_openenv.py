"""Trains a model in an OpenEnv environment, over OpenEnv's own client. It needs: pip install offbeat openenv"""

import os
import random
import socket
import threading

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # no telemetry from OpenEnv's web interface

import uvicorn
from openenv.core import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

import offbeat


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class Digit(Environment):
    """This is an ordinary OpenEnv environment, which could as well run in a container."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, **_):
        self.digit = str(random.Random(seed).randint(1, 9))
        return Hint(text="Guess my digit, from 1 to 9. Write the digit alone.")

    def step(self, action, timeout_s=None, **_):
        guess = next(filter(str.isdigit, action.text), "0")
        won = guess == self.digit
        return Hint(
            text="Yes." if won else "Higher." if guess < self.digit else "Lower.", done=won, reward=float(won)
        )


class Game:
    """This is all that offbeat needs: OpenEnv's results as Gymnasium's tuples."""

    async def reset(self, seed):
        self.client = GenericEnvClient(base_url=url)
        return (await self.client.reset(seed=seed)).observation["text"], {}

    async def step(self, text):
        result = await self.client.step({"text": text})
        return result.observation["text"], result.reward, result.done, False, {}

    async def close(self):
        await self.client.close()


if __name__ == "__main__":
    listening = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    app = create_fastapi_app(Digit, Guess, Hint, max_concurrent_envs=512)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    threading.Thread(target=server.run, args=[[listening]], daemon=True).start()
    offbeat.train(
        model="Qwen/Qwen2.5-0.5B-Instruct", gym=Game, rollout={"turn_tokens": 16, "max_turns": 4}, steps=20
    )
