"""From files, hub sets and rows in memory to problems, and from problems to token ids."""

from offbeat.tasks.answers import answer_text, gold_answer
from offbeat.tasks.dataset import Dataset, build_dataset, load_data
from offbeat.tasks.messages import prompt_identity
from offbeat.tasks.problems import load_problems
from offbeat.tasks.prompts import encode_prompt, encode_prompts, render_prompt
from offbeat.tasks.recorded import RecordedCompletion, RecordedGroup, read_rollouts
from offbeat.tasks.sources import read_rows, write_rows

__all__ = [
    "Dataset",
    "RecordedCompletion",
    "RecordedGroup",
    "answer_text",
    "build_dataset",
    "encode_prompt",
    "encode_prompts",
    "gold_answer",
    "load_data",
    "load_problems",
    "prompt_identity",
    "read_rollouts",
    "read_rows",
    "render_prompt",
    "write_rows",
]
