"""This package holds the mathematics of every method, as pure functions of rewards and log-probs."""

from offbeat.algorithms.loss import Loss, Tokens, Top, entropy, exact_kl
from offbeat.algorithms.objective import Objective
