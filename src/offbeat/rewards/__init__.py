"""This package scores completions with built-in rewards and users' functions, and adds up the results."""

from offbeat.rewards.gold import gold_faults, states_answer, unsuitable_gold
from offbeat.rewards.posing import posed
from offbeat.rewards.scorer import Scorer
