"""A learner turns train samples into a gradient, and the gradient into new weights."""

from offbeat.learner.interface import Learner, LossOutput, ReferenceStats, StepOutput
from offbeat.learner.learner import LocalLearner
from offbeat.learner.optimiser import learning_rate
