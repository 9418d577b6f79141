"""This package plays episodes. Each kind is a file with an `Envs`, and `load_envs` chooses among them."""

from offbeat.config import Config
from offbeat.envs.agent import Agents
from offbeat.envs.answer import Answers
from offbeat.envs.episodes import Episode, Generate, Race, Sampling
from offbeat.envs.game import Games
from offbeat.envs.rollout import Envs, Replay
from offbeat.envs.tools import ToolEnvs


def load_envs(config: Config) -> Envs:
    """Loads and checks the user's code for the kind of episode that the config asks for. It needs no model."""
    kind = Agents if config.agent else Games if config.gym else ToolEnvs if config.has_turns else Answers
    return kind(config)
