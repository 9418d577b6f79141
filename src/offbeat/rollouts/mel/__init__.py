"""Meta-Experience Learning (arXiv 2602.10224) pairs, analyses, replays and internalises.

Ours, where the paper is silent: one pair per group by default, the prompts, a prompt with no kept lesson
counting as 0, the answer-leak filter, and the control replay.
"""

from offbeat.rollouts.mel.generator import LessonGenerator
from offbeat.rollouts.mel.lessons import lesson_metrics, lesson_samples, time_share
from offbeat.rollouts.mel.prompts import load_prompts
