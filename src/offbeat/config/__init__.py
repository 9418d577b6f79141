"""This package defines, loads and validates a run's config. It imports no heavy library."""

from offbeat.config.loading import (
    flatten,
    load_config,
    merge,
    parse_overrides,
    read_config,
    read_yaml,
    to_plain,
)
from offbeat.config.schema import Algorithm, Config, Data, Lora, Mel, Optim, Reward, Schedule, Source
