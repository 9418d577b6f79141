"""Turns train samples into one optimiser step."""

from offbeat.learner.learner import Learner, ReferenceStats, Update
