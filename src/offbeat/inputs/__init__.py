"""This package reads and checks a job's data, rewards, user code and tokenizer, before any weights load."""

from offbeat.inputs.reading import Inputs, open_inputs
