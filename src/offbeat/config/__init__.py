"""This package defines, loads and validates a run's config. It imports no heavy library."""

from offbeat.config.algorithm import Algorithm
from offbeat.config.data import Data
from offbeat.config.loading import (
    flatten,
    load_config,
    merge,
    parse_overrides,
    read_config,
    read_yaml,
    to_plain,
)
from offbeat.config.parts import LearnerSettings, ModelSettings, SamplerSettings
from offbeat.config.rewards import Reward
from offbeat.config.schema import Config, Lora, Mel, Optim, Schedule
from offbeat.config.sources import Source
