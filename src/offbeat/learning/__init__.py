"""Targets in, one optimiser step out."""

from offbeat.learning.learner import Learner, Update

__all__ = ["Learner", "Update"]
