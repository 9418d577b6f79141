"""Holds the training loop, its state and its set-up."""
