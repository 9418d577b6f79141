"""Loads and saves transformers models, and holds what differs between their architectures."""

from offbeat.models.architectures import context_length, explain_context, prompt_limit
from offbeat.models.hardware import gathered, is_out_of_memory, retry_smaller
from offbeat.models.loading import load_architecture, load_tokenizer
from offbeat.models.model import LanguageModel, load_model
from offbeat.models.sources import base_of
