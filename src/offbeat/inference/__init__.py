"""A sampler takes token ids and gives back ids with their log-probs. It knows nothing of chat, rewards or steps."""

from offbeat.inference.interface import Sampler, generate
from offbeat.inference.loading import load_sampler
