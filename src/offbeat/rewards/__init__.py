"""Turn completions into rewards: the built-in graders, users' functions, and their weighted sum."""

from offbeat.rewards.gold import states_answer, unsuitable_gold
from offbeat.rewards.scorer import Scorer

__all__ = ["Scorer", "states_answer", "unsuitable_gold"]
