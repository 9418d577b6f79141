"""This package holds the mathematics of every method, as pure functions of rewards and log-probs."""

from offbeat.algorithms.method import Method
from offbeat.algorithms.objective import Tokens, Top, entropy, exact_kl
