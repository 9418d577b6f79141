"""This package reads problems from files, hub sets and rows in memory, and turns them into token ids."""

from offbeat.data.answers import accepted_answers, answer_text, gold_answer
from offbeat.data.dataset import Dataset, load_data
from offbeat.data.duplicates import problem_identity
from offbeat.data.messages import prompt_identity
from offbeat.data.problems import load_problems
from offbeat.data.prompts import encode_prompt, encode_prompts, render_prompt
from offbeat.data.recorded import RecordedGroup, read_rollouts
from offbeat.data.sources import read_rows, write_rows
