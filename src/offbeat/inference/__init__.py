"""Engines take token ids and give back ids with their log-probs. They know nothing of chat, rewards or steps."""

from offbeat.inference.interface import Engine, generate
from offbeat.inference.loading import analyst_config, load_engine
