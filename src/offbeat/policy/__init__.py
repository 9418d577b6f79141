"""A policy is a model with its sampler and its learner. The trainer and a researcher's own loop both run on it."""

from offbeat.policy.policy import Policy
