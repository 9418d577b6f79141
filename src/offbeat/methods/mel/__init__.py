"""Meta-Experience Learning (arXiv 2602.10224) pairs, analyses, replays and internalises.

Ours, where the paper is silent: one pair per group by default, the prompts, a prompt with no kept lesson
counting as 0, the answer-leak filter, and the control replay.
"""

from offbeat.methods.mel.method import MetaExperience
from offbeat.methods.mel.prompts import load_prompts
