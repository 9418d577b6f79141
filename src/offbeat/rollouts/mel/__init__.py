"""Meta-Experience Learning (arXiv 2602.10224): pair, analyse, replay, internalise.

Ours, where the paper is silent: one pair per group by default, the prompts, a prompt with no kept lesson
counting as 0, the answer-leak filter, and the control replay.
"""

from offbeat.rollouts.mel.lessons import lesson_metrics, lesson_targets
from offbeat.rollouts.mel.prompts import load_prompts
from offbeat.rollouts.mel.study import Student

__all__ = ["Student", "lesson_metrics", "lesson_targets", "load_prompts"]
