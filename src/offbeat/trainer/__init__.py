"""Holds the training loop, its state and its set-up, and the jobs that use a model without training it."""
